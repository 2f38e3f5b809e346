"""A plan as tables with bars. Every cell is `Text`, so that no name is read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from ipu_kit.plan.report import wording
from ipu_kit.plan.report.wording import PARTS, VERDICTS, megabytes, printable
from ipu_kit.plan.result import DISCLAIMER, LIKELY_FITS, TIGHT, TOO_LARGE, IpuMemory, Plan, verdict_of

_COLOURS = {LIKELY_FITS: "green", TIGHT: "yellow", TOO_LARGE: "red"}
_BAR_WIDTH = 16
_SCOPES_SHOWN = 8
_PLAIN_WIDTH = 120
_ASCII = str.maketrans({"█": "#", "░": "+", "·": ".", "─": "-", "→": ">"})


def show(plan: Plan) -> None:
    """In colour on a terminal, and without block characters where its encoding lacks them."""
    console = Console()
    if not console.encoding.startswith("utf"):
        print(as_text(plan).translate(_ASCII).encode("ascii", "backslashreplace").decode())
    elif console.is_terminal:
        console.print(renderable(plan), crop=False)
    else:
        print(as_text(plan))


def as_text(plan: Plan) -> str:
    output = io.StringIO()
    Console(file=output, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False).print(renderable(plan))
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def renderable(plan: Plan) -> RenderableType:
    return Group(*_parts(plan))


def _parts(plan: Plan) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"{VERDICTS[plan.verdict]}. ", f"bold {_COLOURS[plan.verdict]}"), wording.summary(plan)
    )
    yield Text(DISCLAIMER, "dim")
    for problem in plan.problems:
        yield Text(f"A build would stop: {printable(str(problem))}", "red")
    yield from _memory(plan)
    yield from _stages(plan)
    scopes = (
        [
            printable(scope.scope),
            ",".join(map(str, scope.ipus)),
            *(megabytes(getattr(scope, part)) for part in PARTS),
        ]
        for scope in wording.largest_scopes(plan, _SCOPES_SHOWN)
    )
    yield from _table("Largest scopes", ["<Scope", "IPU", *PARTS.values()], scopes)
    quantized = map(wording.quantized_row, plan.quantized)
    yield from _table("Quantised weights", ["<Weight", "Type", "Before", "After", "Error"], quantized)
    changes = (
        [printable(each.description), megabytes(each.saves), VERDICTS[each.verdict]] for each in plan.changes
    )
    yield from _table(
        f"Changes that help. {wording.saving_note(plan)}", ["<Change", "Saves", "<Then"], changes
    )
    yield Text(f"\n{wording.fewest_note(plan)}")
    yield from map(Text, plan.notes)
    if plan.split is not None:
        yield Text(f"{wording.SPLIT_NOTE}\n")
        yield Segments([Segment(plan.scopes_yaml())])  # Unlike Text, it is never wrapped.


def _memory(plan: Plan) -> Iterator[RenderableType]:
    rows: Iterable[list[str | Text]] = (
        [
            str(ipu.ipu),
            *(megabytes(getattr(ipu, part)) for part in (*PARTS, "low", "high")),
            _memory_bar(ipu, plan.target.capacity),
        ]
        for ipu in plan.ipus
    )
    headers = ["IPU", "Weights", "Gradients", "State", "Activations", "Low", "High", "<Of capacity"]
    yield from _table("Memory", headers, rows)
    yield Text("Low (█) and high (░) add constants, temporaries, code and exchange to the tensors.", "dim")
    if off_chip := sum(ipu.off_chip for ipu in plan.ipus):
        yield Text(f"Another {megabytes(off_chip)} is off the chips, in streaming memory.", "dim")


def _memory_bar(ipu: IpuMemory, capacity: int) -> Text:
    low, high = (min(round(_BAR_WIDTH * size / capacity), _BAR_WIDTH) for size in (ipu.low, ipu.high))
    bar = ("█" * low + "░" * (high - low)).ljust(_BAR_WIDTH, "·") + (">" if ipu.high > capacity else "|")
    return Text(bar, _COLOURS[verdict_of([ipu], capacity)])


def _stages(plan: Plan) -> Iterator[RenderableType]:
    most = max((stage.flops for stage in plan.stages), default=0) or 1
    rows: Iterable[list[str | Text]] = (
        [
            str(stage.stage),
            str(stage.ipu),
            wording.flops(stage.flops),
            Text("█" * round(_BAR_WIDTH / 2 * stage.flops / most), "cyan"),
            wording.scope_list(stage.scopes),
        ]
        for stage in plan.stages
    )
    yield from _table("Work for each micro-batch", ["Stage", "IPU", "Work", "<", "<Scopes"], rows)
    if plan.copies:
        yield Text(wording.copies_note(plan))
    if len(plan.stages) > 1:
        remark = "" if plan.schedule.pipelined else " Without enable_pipelining they take turns."
        yield Text(f"The IPUs are busy {plan.busy_share:.0%} of the time.{remark}")


def _table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str | Text]]
) -> Iterator[RenderableType]:
    """Nothing if there are no rows. A header that starts with `<` marks a column of text."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(header.lstrip("<"), justify="left" if header[0] == "<" else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    if table.row_count:
        yield from (Text(f"\n{title}", "bold"), table)
