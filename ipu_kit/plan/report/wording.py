"""The words and figures that the terminal report and the page share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ipu_kit.plan.hardware import MB
from ipu_kit.plan.result import LIKELY_FITS, TIGHT, TOO_LARGE, IpuMemory, Plan, ScopeMemory
from ipu_kit.quant.report import QuantizedLayer

VERDICTS = {LIKELY_FITS: "Likely fits", TIGHT: "Tight", TOO_LARGE: "Too large"}
PARTS = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimizer_state": "Optimizer state",
    "activations": "Activations",
}
SPLIT_NOTE = "To keep these cuts, put this in the strategy in place of auto_split and chunks_per_ipu."
_LONGEST_LIST = 4
# A scope with more than this share of the memory is shown as its parts.
_LARGEST_SHARE = 0.15


def megabytes(size: float) -> str:
    """In kB or B instead, if that is less than 1 MB."""
    if size >= MB:
        return f"{size / MB:,.{int(size < 100 * MB)}f} MB"
    return f"{size / 1000:.0f} kB" if size >= 1000 else f"{size:.0f} B"


def flops(count: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}FLOP"
    return f"{count:.0f} FLOP"


def printable(text: str) -> str:
    """Names come from the model, and must not move the cursor or break a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def scope_list(scopes: Sequence[str]) -> str:
    shown = scopes if len(scopes) <= _LONGEST_LIST else [*scopes[:2], f"{len(scopes) - 3} more", scopes[-1]]
    return printable(", ".join(shown)) or "(no named scope)"


def fullest(plan: Plan) -> IpuMemory:
    return max(plan.ipus, key=lambda ipu: ipu.low if plan.verdict == TOO_LARGE else ipu.high)


def summary(plan: Plan) -> str:
    ipu, cache = fullest(plan), sum(each.cache for each in plan.ipus)
    note = f" The cache, or other state that forward writes, takes {megabytes(cache)} in all, and counts as weights."
    return (
        f"{'Training' if plan.training else 'Inference'} on {len(plan.ipus)} x {plan.target.name} for each replica. "
        f"The fullest, IPU {ipu.ipu}, needs {megabytes(ipu.low)} to {megabytes(ipu.high)} "
        f"of its {megabytes(plan.target.capacity)}.{note if cache else ''}"
    )


def saving_note(plan: Plan) -> str:
    bound = "lower" if plan.verdict == TOO_LARGE else "upper"
    return f"Each saving is for that change alone, on the fullest IPU's {bound} bound."


def fewest_note(plan: Plan) -> str:
    if plan.fewest_ipus is None:
        return "Cutting between layers alone is unlikely to do, on any number of IPUs."
    return f"Fewest IPUs likely to do: {plan.fewest_ipus} for each replica."


def copies_note(plan: Plan) -> str:
    copies = ", ".join(f"{copy.source}→{copy.destination} {megabytes(copy.bytes)}" for copy in plan.copies)
    return f"Copies between IPUs for each micro-batch: {copies}."


def quantized_row(layer: QuantizedLayer) -> list[str]:
    error = "unknown" if layer.relative_error is None else f"{layer.relative_error:.2%}"
    sizes = [megabytes(size) for size in (layer.bytes_before, layer.bytes_after)]
    return [printable(layer.name), f"int{layer.bits}", *sizes, error]


def largest_scopes(plan: Plan, count: int) -> list[ScopeMemory]:
    """Scopes that do not contain one another."""
    children: dict[str, list[ScopeMemory]] = defaultdict(list)
    for scope in plan.scopes:
        children[scope.scope.rpartition(".")[0]].append(scope)
    limit = _LARGEST_SHARE * sum(scope.total for scope in children[""])
    chosen, waiting = [], list(children[""])
    while waiting:
        scope = waiting.pop(0)
        parts = children[scope.scope]
        if scope.total > limit and sum(part.total for part in parts) > scope.total / 2:
            waiting += parts
        elif scope.total:
            chosen.append(scope)
    return sorted(chosen, key=lambda scope: -scope.total)[:count]
