"""Strategies and placements that are checked on the stand-in in CI, and on PopTorch's own Python layer by a script."""

from support.small_models import Forward, mlp
from torch import nn

import ipu_kit as ik
from ipu_kit import spec
from ipu_kit.strategy import popart_types
from ipu_kit.strategy.paddle_aliases import ALIASES

PIPELINED = {"enable_pipelining": True, "accumulation_factor": 8}
LOCATION = {
    "on_chip": 0,
    "use_replicated_tensor_sharding": 1,
    "use_io_tiles_to_load": 1,
    "use_io_tiles_to_store": 0,
    "min_elements_for_off_chip": 4,
    "min_elements_for_replicated_tensor_sharding": 8,
}
OWN_OPTIONS = [
    {},
    PIPELINED,
    {"accumulation_factor": 4, "batches_per_step": 3, "replicated_graph_count": 2},
    {"enable_half_partial": True, "popart_options": {"convolutionOptions": {"enableConvDithering": True}}},
    {"enable_stochastic_rounding": True, "enable_floating_point_checks": True, "random_seed": 2**64 - 1},
    {"enable_fp16": True, "loss_scaling": "auto"},
    {"available_memory_proportion": 1},
    {"available_memory_proportion": [0.2, 1], "num_ipus": 2},
    {"optimizer_state_offchip": True, "replicated_tensor_sharding": True, "replicated_graph_count": 2},
    {
        "profile_dir": "profile",
        "cache_path": "cache",
        "engine_options": {"target.syncReplicasIndependently": True},
    },
    {"patterns": {"TiedGather": True, "InPlace": False}},
    {"compilation_progress_logger": print},
    {"max_grad_norm": 1, **PIPELINED},
    {"accumulate_outer_fragment": {3: [0]}},
    *(
        {"auto_recomputation": mode, **PIPELINED}
        for mode in ("Standard", "NormOnly", "Pipeline", "RecomputeAll")
    ),
    *({"device": "offline", "target": target} for target in ("gc200", "bow", "c600")),
    *({"device": device} for device in ("ipu", "ipu_model")),
    *({name: LOCATION} for name in ALIASES if name.startswith("location_")),
]


def other_values(cpp_type):
    """Valid values of one of PopART's types, among them one that is not the default."""
    container, item = popart_types.container_of(cpp_type)
    if container:
        return [{"key": value} if container == "map" else [value] for value in other_values(item)]
    if popart_types.is_enum(cpp_type):
        return list(spec.popart_api()["enums"][cpp_type])
    if popart_types.is_class(cpp_type):
        return [{}]
    return {"bool": [True, False], "std::string": ["text"], "TensorId": ["text"]}.get(cpp_type, [32])


def passed_through():
    """(path, keywords) for every one of PopART's options, and every alias of one."""
    leaves = popart_types.leaves()
    for path, leaf in leaves.items():
        for value in other_values(leaf["type"]):
            yield path, {"popart_options": {path: value}}
    for name, alias in ALIASES.items():
        for value in other_values(leaves[alias["popart"]]["type"]) if alias["popart"] in leaves else ():
            yield alias["popart"], {name: value}


def in_blocks(self, x):
    x = self.a(x)
    with ik.NameScopeHelper("middle", ipu=1):
        x = self.b(x)
    x = self.c(x)
    with ik.ipu_shard_guard(index=0):
        return self.d(x)


def _twice(self, x):
    with ik.NameScopeHelper("first"):
        x = self.a(x)
    with ik.NameScopeHelper("second", ipu=1):
        return self.a(x)


def _after_an_empty_block(m, x):
    x = m.a.bias.addmm(x, m.a.weight)
    with ik.ipu_shard_guard(index=1):
        pass
    return x.addmm(x, x.new_ones(x.shape[1], x.shape[1]))


def _with_a_detour(self, x):
    x = self.a(x)
    with ik.NameScopeHelper("", ipu_offset=1):
        x = self.b(x)
    return nn.functional.linear(x, self.c.weight, self.c.bias)


def _through_a_list(self, x):
    for layer in self.layers:
        x = layer(x).relu()
    return x


def layered(function, names="abcd"):
    return Forward(function, **{name: nn.Linear(6, 6) for name in names})


def with_a_list():
    return Forward(_through_a_list, layers=nn.ModuleList([nn.Linear(6, 6), nn.Identity(), nn.Linear(6, 6)]))


# The model, the options, and the (stage, IPU) of each linear layer and then of the loss.
PLACEMENTS = {
    "one IPU": (mlp, {}, [(0, 0)] * 6),
    "0, 1, 0 is three stages": (
        mlp,
        {"scopes": {"blocks.1": {"ipu": 1}, "head": {"ipu": 0}}, **PIPELINED},
        [(0, 0), (0, 0), (1, 1), (1, 1), (2, 0), (2, 0)],
    ),
    "sharded on three IPUs": (
        mlp,
        {"scopes": {"blocks": {"ipu": 1}, "loss": {"ipu": 2}}},
        [(0, 0), (1, 1), (1, 1), (1, 1), (1, 1), (2, 2)],
    ),
    "stages with gaps": (
        mlp,
        {"scopes": {"blocks.0": {"ipu": 1, "stage": 4}, "head": {"ipu": 2, "stage": 9}}, **PIPELINED},
        [(0, 0), (1, 1), (1, 1), (1, 1), (2, 2), (2, 2)],
    ),
    "chunks": (
        mlp,
        {
            "scopes": {"blocks.0": {"ipu": 1}, "blocks.1": {"ipu": 0, "chunk_id": 1}, "head": {"ipu": 1}},
            **PIPELINED,
        },
        [(0, 0), (1, 1), (2, 0), (2, 0), (3, 1), (3, 1)],
    ),
    "blocks in code": (lambda: layered(in_blocks), PIPELINED, [(0, 0), (1, 1), (1, 1), (2, 0), (2, 0)]),
    "config beats code": (
        lambda: layered(in_blocks),
        {"scopes": {"middle": {"ipu": 0}, "c": {"ipu": 1}}},
        [(0, 0), (0, 0), (1, 1), (2, 0), (2, 0)],
    ),
    "a module called twice": (lambda: layered(_twice, "a"), {}, [(0, 0), (1, 1), (1, 1)]),
    "an empty block": (lambda: layered(_after_an_empty_block, "a"), {}, [(0, 0), (1, 1), (1, 1)]),
    "a detour": (lambda: layered(_with_a_detour, "abc"), {}, [(0, 0), (1, 1), (2, 0), (2, 0)]),
    "a cut on a ModuleList and on an Identity": (
        with_a_list,
        {"scopes": {"layers": {"ipu": 1}, "layers.1": {"ipu": 0}}},
        [(0, 1), (1, 0), (1, 0)],
    ),
}
