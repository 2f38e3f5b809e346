"""Small models that are trained on a device and compared with eager PyTorch.

On the SDK they test what the emulator cannot: that PopART behaves as ipu_kit has read its source to.
"""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch import nn

from ipu_kit.errors import IpuKitError, IpuKitWarning, MachineFault
from ipu_kit.host.devices import choose_device
from ipu_kit.host.launch import Launch
from ipu_kit.optim import Optimizer
from ipu_kit.strategy import IpuStrategy
from ipu_kit.testing import assert_matches_torch

_ROWS, _CLASSES = 48, 3
_PIPELINE = {"enable_pipelining": True, "accumulation_factor": 3, "num_ipus": 2, "scopes": {"3": {"ipu": 1}}}


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str  # "passed", "failed" or "skipped"
    device: str
    detail: str = ""


def _batch(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(_ROWS, *shape), torch.randint(_CLASSES, (_ROWS,))


def _mlp(dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, _CLASSES))


def _mlp_gradients(strategy: IpuStrategy) -> None:
    assert_matches_torch(_mlp(), _batch(8), strategy, loss="cross_entropy")


def _inference(strategy: IpuStrategy) -> None:
    assert_matches_torch(_mlp(), _batch(8)[:1], strategy)


def _cnn(strategy: IpuStrategy) -> None:
    layers = (
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, _CLASSES),
    )
    assert_matches_torch(nn.Sequential(*layers), _batch(1, 8, 8), strategy, loss="cross_entropy")


def _transformer(strategy: IpuStrategy) -> None:
    encoder = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), encoder, nn.Flatten(), nn.Linear(64, _CLASSES))
    assert_matches_torch(model, (torch.randint(20, (_ROWS, 4)), _batch()[1]), strategy, loss="cross_entropy")


def _handing_over(strategy: IpuStrategy) -> None:
    """Two updates in torch, two on the device and two in torch again, under a schedule, against six in torch."""
    x, y = (tensor[:4] for tensor in _batch(8))
    model = _mlp()
    reference = copy.deepcopy(model)

    def start(module: nn.Module) -> Any:
        return torch.optim.lr_scheduler.ExponentialLR(torch.optim.AdamW(module.parameters(), lr=0.01), 0.8)

    def train_in_torch(module: nn.Module, schedule: Any, updates: int) -> None:
        for _ in range(updates):
            schedule.optimizer.zero_grad()
            nn.functional.cross_entropy(module(x), y).backward()
            schedule.optimizer.step()
            schedule.step()

    train_in_torch(reference, start(reference), 6)
    schedule = start(model)
    train_in_torch(model, schedule, 2)
    with strategy.build(model, (x, y), loss="cross_entropy", optimizer=schedule.optimizer) as session:
        for _ in range(2):
            session.run(x, y)
            schedule.step()
            session.detach()
        session.sync()
    train_in_torch(model, schedule, 2)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def _resuming(strategy: IpuStrategy) -> None:
    """A run with dropout, continued from a checkpoint by a session that loads the first one's executable."""
    x, y = (tensor[:4] for tensor in _batch(8))
    with tempfile.TemporaryDirectory() as folder:
        cached = strategy.copy(cache_path=f"{folder}/cache")
        with cached.build(_mlp(0.5), (x, y), loss="cross_entropy", optimizer=Optimizer("adam")) as session:
            session.run(x, y)
            session.save(f"{folder}/checkpoint")
            expected = [session.run(x, y) for _ in range(2)]
        with cached.build(_mlp(0.5), (x, y), loss="cross_entropy", optimizer=Optimizer("adam")) as session:
            session.load(f"{folder}/checkpoint")
            torch.testing.assert_close([session.run(x, y) for _ in range(2)], expected)
            if session.cache_status is not None and not session.cache_status.hit:
                raise AssertionError(f"The second session missed the cache: {session.cache_status.reason}.")


@dataclass(frozen=True)
class _Case:
    name: str
    run: Callable[[IpuStrategy], None]
    options: dict[str, Any] = field(default_factory=dict)


_CASES = (
    _Case("inference over several batches", _inference, {"batches_per_step": 3}),
    _Case("gradient accumulation", _mlp_gradients, {"accumulation_factor": 3}),
    _Case("a pipelined CNN with BatchNorm", _cnn, _PIPELINE),
    _Case("a pipelined transformer", _transformer, _PIPELINE),
    _Case("two replicas", _mlp_gradients, {"replicated_graph_count": 2, "num_ipus": 2}),
    _Case("fp16 with loss scaling", _mlp_gradients, {"enable_fp16": True, "loss_scaling": 128}),
    _Case("AdamW state to the device and back", _handing_over),
    _Case("resuming from a checkpoint and the cache", _resuming),
)


def run_selftest(device: str = "auto", **options: Any) -> Iterator[Outcome]:
    """Each outcome as it becomes known. On hardware every case is a compile, of a minute or so."""
    base = IpuStrategy(device=device, micro_batch_size=4, random_seed=0, **options)
    kind = choose_device(base, 1, Launch()).kind
    for case in _CASES:
        yield _attempt(case, base.copy(device=kind, **case.options), kind)


def _attempt(case: _Case, strategy: IpuStrategy, kind: str) -> Outcome:
    try:
        device = choose_device(strategy, strategy.num_ipus or 1, Launch())
    except IpuKitError as error:
        return Outcome(case.name, "skipped", kind, str(error))
    if device.kind != kind:
        return Outcome(case.name, "skipped", kind, device.fallback_reason)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore", IpuKitWarning)
            torch.manual_seed(0)
            case.run(strategy)
    except MachineFault:
        raise
    except (AssertionError, IpuKitError) as error:
        return Outcome(case.name, "failed", kind, str(error))
    return Outcome(case.name, "passed", kind)
