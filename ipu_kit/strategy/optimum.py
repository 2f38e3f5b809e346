"""Translates optimum-graphcore's IPUConfig into a strategy's options."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ipu_kit.config.validation import shown
from ipu_kit.errors import ConfigError
from ipu_kit.strategy.optimum_schema import OptimumConfig

# optimum knows each model's modules from its own code. These are the names that transformers uses.
LAYERS = "**.{layer,layers,h,block,blocks}"
EMBEDDING = "**.{word_embeddings,wte,embed_tokens}"
PROJECTION = "**.{lm_head,proj_out}"

_WILDCARD = -1
_DEFAULT_PROPORTION = 0.2
_USE_A_MESH = "to spread a weight over IPUs, set mesh and give its scope a shard setting"
# Why a key that is set cannot be honoured.
_NOT_HONOURED = {
    "serialized_embedding_splits_per_ipu": _USE_A_MESH,
    "serialized_projection_splits_per_ipu": _USE_A_MESH,
    "parallelize_kwargs": "these are arguments of optimum's own model classes",
    "explicit_ir_inference": "set PopART's explicit-IR options in popart_options",
    "execute_encoder_on_cpu_for_generation": "the whole model runs on the IPU",
    "synthetic_data": "set syntheticDataMode in popart_options",
    "compile_only": "set device to offline",
    "use_popdist": "PopDist is used exactly when the job is started by poprun",
}


@dataclass
class Translation:
    """One mode of a config as `options`, with a note for each key that is `not_honoured`."""

    config: OptimumConfig
    training: bool
    layers: str | None
    num_layers: int | None
    embedding: str | None
    projection: str | None
    options: dict[str, Any] = field(init=False, default_factory=dict)
    not_honoured: dict[str, str] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        if self.num_layers is not None and (type(self.num_layers) is not int or self.num_layers < 1):
            raise ConfigError(f"num_layers must be a whole number from 1, got {shown(self.num_layers)}.")
        for pattern in (self.layers, self.embedding, self.projection):
            if pattern is not None and not isinstance(pattern, str):
                raise ConfigError(f"Expected a scope path, such as 'encoder.layer', got {shown(pattern)}.")
        counts, ipus = self._layout()
        self._batching(ipus)
        self._placement(counts)
        self._memory(ipus)
        self._compilation()
        if self.training:
            self._training()
        for name, reason in _NOT_HONOURED.items():
            if self._value(name):
                self.not_honoured[self._key(name)] = reason

    def _key(self, name: str) -> str:
        twin = f"inference_{name}"
        return twin if not self.training and twin in OptimumConfig.model_fields else name

    def _value(self, name: str) -> Any:
        return getattr(self.config, self._key(name))

    def _scope(self, pattern: str, **settings: Any) -> None:
        self.options.setdefault("scopes", {}).setdefault(pattern, {}).update(settings)

    def _layout(self) -> tuple[list[int], int]:
        """Layers on each IPU, wildcards and all, and the IPUs in a replica."""
        own_counts = self._value("layers_per_ipu")
        counts = own_counts or self.config.layers_per_ipu
        ipus = self._value("ipus_per_replica")
        if ipus is None and (not own_counts or counts == [_WILDCARD]):
            ipus = self.config.ipus_per_replica
        ipus = ipus or len(counts)
        if counts == [_WILDCARD] or ipus == 1:
            return [_WILDCARD] * ipus, ipus
        if len(counts) != ipus:
            raise ConfigError(f"layers_per_ipu has {len(counts)} entries, but ipus_per_replica is {ipus}.")
        return counts, ipus

    def _batching(self, ipus: int) -> None:
        replicas = self._value("replication_factor")
        self.options.update(
            num_ipus=ipus * replicas,
            replicated_graph_count=replicas,
            batches_per_step=self._value("device_iterations"),
        )

    def _placement(self, counts: list[int]) -> None:
        if self.num_layers is not None:
            counts = _fill_wildcards(counts, self.num_layers)
        elif _WILDCARD in counts[:-1]:
            self.options["auto_split"] = True
            key = self._key("layers_per_ipu") if self._value("layers_per_ipu") else "layers_per_ipu"
            self.not_honoured[key] = (
                "-1 shares the layers equally, and the file lacks their number, so auto_split chooses the "
                "cuts; pass num_layers for optimum's own"
            )
            return
        first = 0
        for ipu, count in enumerate(counts):
            if ipu and count:
                self._scope(f"{self.layers or LAYERS}.{first}", ipu=ipu)
            first += count
        if len(counts) > 1:
            self.options["layer_counts"] = {self.layers or LAYERS: 0 if _WILDCARD in counts else first}

    def _memory(self, ipus: int) -> None:
        proportion = self._value("matmul_proportion")
        if proportion is None:
            proportion = self.config.matmul_proportion
            if isinstance(proportion, list) and len(proportion) not in (1, ipus):
                proportion = _DEFAULT_PROPORTION
        self.options["available_memory_proportion"] = proportion
        self.options["enable_half_partial"] = self.config.enable_half_partials
        patterns = {"embedding": self.embedding or EMBEDDING, "projection": self.projection or PROJECTION}
        for part, pattern in patterns.items():
            factor = self._value(f"{part}_serialization_factor")
            if factor > 1:
                self._scope(pattern, serialize=factor)

    def _compilation(self) -> None:
        cache = self.config.executable_cache_dir
        self.options["cache_path"] = None if cache in ("", "disabled") else cache
        self.options["profile_dir"] = self.config.profile_dir or None
        self.options["random_seed"] = self.config.seed

    def _training(self) -> None:
        config = self.config
        is_cut = any("ipu" in settings for settings in self.options.get("scopes", {}).values())
        pipelined = is_cut or "auto_split" in self.options
        self.options.update(
            accumulation_factor=config.gradient_accumulation_steps,
            enable_pipelining=pipelined,
            enable_stochastic_rounding=True,
            optimizer_state_offchip=config.optimizer_state_offchip,
            replicated_tensor_sharding=config.replicated_tensor_sharding,
        )
        if config.auto_loss_scaling:
            self.options["loss_scaling"] = "auto"
        if config.enable_half_first_order_momentum:
            self.options["accl1_type"] = "FLOAT16"
        if config.decompose_grad_sum:
            self.options["decompose_grad_sum"] = True
        if config.recompute_checkpoint_every_layer:
            self._recomputation(has_layers=is_cut or self.layers is not None, pipelined=pipelined)
        if config.output_mode != "all":
            self.not_honoured["output_mode"] = "a session returns the outputs of every micro-batch"

    def _recomputation(self, has_layers: bool, pipelined: bool) -> None:
        if has_layers:
            self._scope(f"{self.layers or LAYERS}.*", recompute=True)
            return
        self.options["auto_recomputation"] = "Pipeline" if pipelined else "Standard"
        self.not_honoured["recompute_checkpoint_every_layer"] = (
            "the layers are not known, so auto_recomputation chooses the checkpoints; pass layers"
        )


def _fill_wildcards(counts: list[int], num_layers: int) -> list[int]:
    """Share out the remaining layers as optimum does: equally, and what is left over to the last wildcard."""
    wild = [ipu for ipu, count in enumerate(counts) if count == _WILDCARD]
    placed = sum(counts) + len(wild)
    if placed > num_layers or (placed < num_layers and not wild):
        raise ConfigError(f"layers_per_ipu {counts} places {placed} layers, but num_layers is {num_layers}.")
    share, left_over = divmod(num_layers - placed, len(wild) or 1)
    return [
        count if ipu not in wild else share + (left_over if ipu == wild[-1] else 0)
        for ipu, count in enumerate(counts)
    ]
