#!/usr/bin/env python
"""Checks ipu_kit against the Python layer of a graphcore/poptorch checkout. It needs no SDK.

    python scripts/upstream_poptorch_check.py CHECKOUT

PopTorch's options, blocks, optimizers and executor run as they are. Its native module is replaced by one that
computes with eager torch, so this says nothing about PopTorch's tracer or compiler.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any, Callable

TESTS = Path(__file__).resolve().parents[1] / "tests"
_KINDS = {"BOOL": "bool", "DOUBLE": "double", "ENUM": "uint64", "STRING": "string", "UINT64": "uint64"}


def parser_keys(checkout: Path) -> dict[str, str]:
    """The type of each key for which the native parser registers a setter."""
    source = (checkout / "popart_compiler/source/SessionOptions.cpp").read_text(encoding="utf-8")
    keys = {key: kind for kind, key in re.findall(r'registerSetter\(\s*(\w+)_options,\s*"([\w.]+)"', source)}
    macros = re.findall(r"^\s+ADD_POPART_(\w+)_OPTION\(\s*([\w.]+)", source, re.MULTILINE)
    return {**keys, **{key: _KINDS[kind] for kind, key in macros}}


def check_table(poptorch: Any, checkout: Path) -> str:
    keys = parser_keys(checkout)
    require(
        keys == poptorch._native.API["backend_option_keys"]["types"], "The table differs from the parser."
    )
    return f"{len(keys)} keys of the native parser equal the table that CI uses"


def check_options(poptorch: Any, _: Path) -> str:
    from support import poptorch_cases as cases

    import ipu_kit as ik

    taken, refused, keys = 0, 0, set()
    for options in [*cases.OWN_OPTIONS, *(options for _, options in cases.passed_through())]:
        for training in (True, False):
            try:
                converted = ik.IpuStrategy(**options).to_poptorch(training)
            except ik.ConfigError:
                require(options not in cases.OWN_OPTIONS or "patterns" in options, f"{options} is refused.")
                refused += 1
                continue
            values = pickle.loads(pickle.dumps(converted.clone())).toDict()
            poptorch._native.parse_options(values)
            keys.update(values)
            taken += 1
    return f"{taken} conversions give {len(keys)} keys, all known and rightly typed; {refused} are refused"


def check_progress(poptorch: Any, _: Path) -> str:
    from support.small_models import mlp, rows

    import ipu_kit as ik

    heard = []
    options = ik.IpuStrategy(compilation_progress_logger=lambda *pair: heard.append(pair)).to_poptorch(False)
    executor = poptorch.inferenceModel(mlp(), options)
    executor.compile(rows(2)[0])
    require(heard == [(0, 100), (50, 100), (100, 100)], f"The logger heard {heard}.")
    require(executor.compilationTime() is not None, "There is no compilation time.")
    pickle.dumps(executor.options)
    return "the logger is heard through the executor's copy of the options, which can still be pickled"


def check_blocks(poptorch: Any, _: Path) -> str:
    from support import poptorch_cases as cases
    from support.poptorch_host import on_poptorch
    from support.small_models import rows

    import ipu_kit as ik

    for name, (make, options, expected) in cases.PLACEMENTS.items():
        optimizer = ik.Optimizer("sgd")
        with on_poptorch(**options).build(make(), rows(2), loss="cross_entropy", optimizer=optimizer):
            found = poptorch.poptorch_core.places
        require(found == expected, f"{name}: the stages and IPUs are {found}, not {expected}.")
    return f"{len(cases.PLACEMENTS)} placements give the expected stages and IPUs"


def check_scope_settings(poptorch: Any, _: Path) -> str:
    from support.poptorch_host import on_poptorch
    from support.small_models import mlp, rows

    from ipu_kit.testing import assert_matches_torch

    scopes = {"blocks.*": {"recompute": True, "serialize": 2, "available_memory_proportion": 0.2}}
    assert_matches_torch(mlp(), rows(2), on_poptorch(scopes=scopes), loss="cross_entropy")
    expected = {
        "recomputation_checkpoint",
        "set_available_memory",
        "set_matmul_serialization",
        "push_name_scope",
    }
    require(expected <= poptorch.poptorch_core.called, f"Only {poptorch.poptorch_core.called} were called.")
    return "checkpoints, serialisation, memory proportions and name scopes reach their operators"


def check_sessions(poptorch: Any, _: Path) -> str:
    import torch
    from support.poptorch_host import on_poptorch
    from support.small_models import assert_same_state, eager_update, mlp, rows

    optimizers: list[Callable[[Any], Any]] = [
        lambda parameters: torch.optim.SGD(parameters, 0.1),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
        lambda parameters: torch.optim.Adam(parameters, 0.01, weight_decay=0.1),
        lambda parameters: torch.optim.AdamW(parameters, 0.01),
        lambda parameters: torch.optim.RMSprop(parameters, 0.01, momentum=0.5, centered=True, eps=1e-3),
    ]
    strategy = on_poptorch(micro_batch_size=2, accumulation_factor=2, loss_scaling=16)
    for make in optimizers:
        model, reference = mlp(), mlp()
        ours, theirs = make(model.parameters()), make(reference.parameters())
        eager_update(model, ours, *rows(4))
        eager_update(reference, theirs, *rows(4))
        with strategy.build(model, rows(4), loss="cross_entropy", optimizer=ours) as session:
            for seed in range(4):
                session.run(*rows(4, seed))
                eager_update(reference, theirs, *rows(4, seed))
                weights, state = session.state_dict(), copy.deepcopy(session.optimizer_state_dict())
                if seed % 2:
                    session.detach()
                session.load_state_dict(weights)
                session.load_optimizer_state_dict(state)
                ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.05 / (seed + 1)
                session.optimizer_state_dict()
                session.detach()
            session.sync()
        assert_same_state(model.state_dict(), reference.state_dict())
    return f"{len(optimizers)} optimizers match eager torch through schedules, reloading and detaching"


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def run_checks(checkout: Path) -> int:
    sys.path.insert(0, str(TESTS))
    warnings.filterwarnings("ignore", "poptorch.Options cannot hold")
    poptorch = importlib.import_module("support.poptorch_layer").load(checkout)
    for check in (
        check_table,
        check_options,
        check_progress,
        check_blocks,
        check_scope_settings,
        check_sessions,
    ):
        print(f"ok: {check(poptorch, checkout)}", flush=True)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not (arguments.checkout / "python" / "options.py").is_file():
        parser.error(f"{arguments.checkout} is not a checkout of graphcore/poptorch.")
    if arguments.in_process:
        return run_checks(arguments.checkout)
    # Importing PopTorch changes the interpreter's hooks. -B keeps bytecode out of the checkout.
    return subprocess.call([sys.executable, "-B", __file__, str(arguments.checkout), "--in-process"])


if __name__ == "__main__":
    sys.exit(main())
