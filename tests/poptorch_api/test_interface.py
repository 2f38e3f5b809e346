"""The emulated PopTorch's names and signatures, against a table taken from PopTorch's source, and its loader."""

import inspect
import json
import os
from pathlib import Path

import pytest
import torch

from ipu_kit import poptorch
from ipu_kit.poptorch import DataLoaderMode

API = json.loads((Path(__file__).parents[1] / "data" / "poptorch-api.json").read_text(encoding="utf-8"))
# By the beginnings of their names.
INTERNAL = (
    *(
        "poptorchAtExit",
        "registerGeometric",
        "accessAttributes",
        "getIpuTensorId",
        "options._I",
        "_options_impl",
    ),
    *("LegacyBeginBlockFn", "optim.Optimizer.__init__", "PoplarExecutor.__init__", "MultiConv.__init__"),
    "options._PopartOptions.checkIsFrozen",
)
NOT_EMULATED = ("CPU", "ctc_beam_search_decoder", "fps", "nearest", "ipu_print_tensor")


def parameters_of(function):
    return [
        (p.name, p.default is p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def listed(parameters):
    return [(parameter["name"], "default" not in parameter) for parameter in parameters]


def test_enums_have_poptorchs_values():
    for name, entry in API["enums"].items():
        assert {member.name: member.value for member in getattr(poptorch, name)} == entry["members"]


def test_functions_and_methods_have_poptorchs_signatures():
    groups = {name: type(getattr(poptorch.Options(), group)) for group, name in API["options_groups"].items()}
    lacking = []

    def compare(owner, name, parameters, label):
        if not hasattr(owner, name) or parameters_of(getattr(owner, name)) != listed(parameters):
            lacking.append(label)

    def owner_of(path):
        module, _, name = path.rpartition(".")
        return getattr(poptorch, module, None) if module else poptorch, name

    for path, entry in API["functions"].items():
        compare(*owner_of(path), entry["parameters"], path)
    for path, entry in API["classes"].items():
        kind = groups.get(path) or getattr(*owner_of(path), None)
        for name, parameters in entry.get("methods", {}).items():
            if not name.startswith("__") or (name == "__init__" and path not in groups):
                compare(kind, name, parameters, f"{path}.{name}")
    assert [label for label in lacking if not label.startswith(INTERNAL + NOT_EMULATED)] == []


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return {"index": torch.tensor(index), "process": torch.tensor(os.getpid())}


@pytest.mark.parametrize(
    ("mode", "keywords", "sizes"),
    [
        (DataLoaderMode.Sync, {}, [6, 6]),
        (DataLoaderMode.Async, {}, [6, 6]),
        (DataLoaderMode.AsyncRebatched, {"rebatched_worker_size": 4, "drop_last": False}, [6, 6, 2]),
    ],
)
def test_a_batch_fills_a_call(mode, keywords, sizes):
    forked = {"sharing_strategy": poptorch.SharingStrategy.Fork}
    options = poptorch.Options().deviceIterations(3)
    loader = poptorch.DataLoader(
        options, Numbers(), batch_size=2, mode=mode, async_options=forked, **keywords
    )
    for _ in range(2):
        batches = list(loader)
        assert [len(batch["index"]) for batch in batches] == sizes and len(loader) == len(sizes)
        assert torch.cat([batch["index"] for batch in batches]).tolist() == list(range(sum(sizes)))
        assert (batches[0]["process"][0] == os.getpid()) == (mode == DataLoaderMode.Sync)


def test_processes_share_out_a_shuffled_data_set():
    seen = []
    for rank in range(2):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(rank, 2)
        seen += [
            int(i)
            for batch in poptorch.DataLoader(options, Numbers(), 3, shuffle=True)
            for i in batch["index"]
        ]
    assert len(set(seen)) == len(seen) == 12 and seen != sorted(seen)
