"""`Plan` and its parts. Sizes are bytes, and work is for one micro-batch on one replica."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ipu_kit.config.types import plain
from ipu_kit.config.yaml import dump_yaml
from ipu_kit.errors import ConfigError, Problem
from ipu_kit.plan.hardware import Target
from ipu_kit.plan.schedule import Schedule
from ipu_kit.quant.report import QuantizedLayer

FORMAT_VERSION = 1
LIKELY_FITS, TIGHT, TOO_LARGE = "likely_fits", "tight", "too_large"
DISCLAIMER = "This is an estimate from the graph. Only the compiler decides whether a model fits."
STREAMING_NOTE = (
    "The weights alone are more than the chip holds. IPU systems can stream weights from off-chip memory, layer by "
    "layer, and so run far larger models on few IPUs. ipu_kit does not do that: the limit is ours, not the hardware's."
)
SHARDS_NOTE = (
    "The busy share assumes that a layer's shards or experts take turns on a micro-batch, and that copies between "
    "them take no time. Poplar may overlap shards that do not depend on each other."
)


@dataclass(frozen=True)
class IpuMemory:
    ipu: int
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    stashes: int  # the part of `activations` that pipelining holds for micro-batches in flight
    constants: int
    temporaries: int
    code_low: int
    code_high: int
    low: int
    high: int
    off_chip: int  # in streaming memory, and in none of the other figures
    cache: int = 0  # the part of `weights` that forward writes, such as a generator's KV cache


@dataclass(frozen=True)
class ScopeMemory:
    scope: str
    ipus: tuple[int, ...]
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    flops: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.activations


@dataclass(frozen=True)
class Stage:
    stage: int
    ipu: int
    chunk_id: int | None
    scopes: tuple[str, ...]  # the outermost ones that lie wholly in it
    flops: int
    stash_depth: int


@dataclass(frozen=True)
class Copy:
    source: int
    destination: int
    bytes: int


@dataclass(frozen=True)
class Change:
    """A way to need less memory. `strategy.copy(**options)` makes it."""

    description: str
    options: dict[str, Any]
    saves: int  # on the fullest IPU: of `low` if the plan is too large, else of `high`
    verdict: str  # after this change alone


def verdict_of(ipus: Sequence[IpuMemory], capacity: int) -> str:
    if any(ipu.low > capacity for ipu in ipus):
        return TOO_LARGE
    return TIGHT if any(ipu.high > capacity for ipu in ipus) else LIKELY_FITS


def weights_exceed(ipus: Sequence[IpuMemory], capacity: int) -> bool:
    return any(ipu.weights + ipu.code_low > capacity for ipu in ipus)


@dataclass(frozen=True, repr=False)
class Plan:
    """What a build would put on each IPU of one replica. `print` shows it as tables."""

    target: Target
    training: bool
    ipus: list[IpuMemory]
    stages: list[Stage]
    scopes: list[ScopeMemory]
    copies: list[Copy]
    schedule: Schedule
    quantized: list[QuantizedLayer]
    changes: list[Change] = field(default_factory=list)  # the largest saving first; none if it likely fits
    fewest_ipus: int | None = None  # per replica, with auto_split; None if no number is likely to do
    split: dict[str, dict[str, Any]] | None = None  # `scopes` with the cuts that auto_split chose
    problems: list[Problem] = field(default_factory=list)  # broken rules that stop a build, but not a plan
    sharded: bool = False  # whether shards or experts spread a layer over IPUs

    @property
    def verdict(self) -> str:
        """One of "likely_fits", "tight" and "too_large"."""
        return verdict_of(self.ipus, self.target.capacity)

    @property
    def busy_share(self) -> float:
        return self.schedule.busy_share

    @property
    def notes(self) -> list[str]:
        """What the figures assume, and what ipu_kit cannot do about them."""
        notes = [SHARDS_NOTE] if self.sharded else []
        return [*notes, STREAMING_NOTE] if weights_exceed(self.ipus, self.target.capacity) else notes

    def scopes_yaml(self) -> str:
        """The block that takes the place of `auto_split` in a job's strategy; empty without auto_split."""
        return "" if self.split is None else dump_yaml({"scopes": self.split})

    def to_dict(self) -> dict[str, Any]:
        tables: dict[str, Sequence[Any]] = {
            name: getattr(self, name)
            for name in ("ipus", "stages", "scopes", "copies", "quantized", "changes", "problems")
        }
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "note": DISCLAIMER,
            "notes": self.notes,
            "target": self.target.name.lower(),
            "capacity": self.target.capacity,
            "training": self.training,
            "pipelined": self.schedule.pipelined,
            "busy_share": self.busy_share,
            "fewest_ipus": self.fewest_ipus,
            "split": plain(self.split),
            **{name: [plain(asdict(row)) for row in rows] for name, rows in tables.items()},
        }

    def to_html(self, path: str | os.PathLike[str] | None = None, *, title: str = "Memory plan") -> str:
        """One self-contained page, which is also written to `path` if one is given."""
        from ipu_kit.plan.report.page import render_page

        page = render_page(self, title)
        if path is not None:
            try:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(page, encoding="utf-8", errors="replace")
            except OSError as error:
                raise ConfigError(f"Cannot write the plan to {path}: {error.strerror}.") from error
        return page

    def __rich__(self) -> Any:
        from ipu_kit.plan.report.terminal import renderable

        return renderable(self)

    def __str__(self) -> str:
        from ipu_kit.plan.report.terminal import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<Plan: {self.verdict} on {len(self.ipus)} x {self.target.name}, {len(self.stages)} stage(s)>"
