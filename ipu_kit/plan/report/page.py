"""A plan as one web page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from ipu_kit.plan.report import wording
from ipu_kit.plan.report.wording import PARTS, VERDICTS, megabytes
from ipu_kit.plan.result import DISCLAIMER, IpuMemory, Plan, ScopeMemory, verdict_of
from ipu_kit.plan.schedule import Span

_SCOPES_SHOWN = 12
_MOST_SPANS = 1500
_MICRO_BATCHES_SHOWN = 16
# The shares of the timeline that a span needs to be drawn, and to have room for its number.
_VISIBLE_WIDTH, _LABELLED_WIDTH = 0.0002, 0.016


class _Html(str):
    """Markup. Any other string is text, and `_tag` escapes it."""


def _tag(name: str, *children: str, css: str = "", **attributes: str) -> _Html:
    attributes = {"class": css, **attributes} if css else attributes
    opening = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, _Html) else escape(child) for child in children)
    return _Html(f"<{name}{opening}>{inside}</{name}>")


def render_page(plan: Plan, title: str) -> str:
    style = (Path(__file__).parent / "templates" / "plan.css").read_text(encoding="utf-8")
    head = _tag(
        "head",
        _Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        _tag("title", title),
        _tag("style", _Html(style)),
    )
    sections = (_memory, _changes, _timeline, _stages, _scopes, _quantized, _split)
    body = _tag(
        "main",
        _tag("header", _tag("h1", title), _verdict(plan.verdict)),
        _tag("p", wording.summary(plan)),
        _note(f"{wording.fewest_note(plan)} {DISCLAIMER}"),
        *map(_note, plan.notes),
        *(_tag("p", f"A build would stop: {problem}", css="too_large") for problem in plan.problems),
        *(section(plan) for section in sections),
    )
    return f"<!DOCTYPE html>\n{_tag('html', head, _tag('body', body), lang='en')}\n"


def _memory(plan: Plan) -> str:
    capacity = plan.target.capacity
    scale = max(capacity, *(ipu.high for ipu in plan.ipus))
    rows = [
        (
            f"IPU {ipu.ipu}",
            _memory_track(ipu, capacity, scale),
            _tag("span", f"{megabytes(ipu.low)} to {megabytes(ipu.high)}", css=verdict_of([ipu], capacity)),
        )
        for ipu in plan.ipus
    ]
    chart = _chart(rows, {0.0: "0", capacity / scale: f"Capacity {megabytes(capacity)}"})
    legend = {**PARTS, "overhead": "Least code", "maybe": "Temporaries and code, at most"}
    return _section("Memory on each IPU", chart, legend=legend)


def _memory_track(ipu: IpuMemory, capacity: int, scale: int) -> _Html:
    parts = [(css, label, getattr(ipu, css)) for css, label in PARTS.items()]
    parts.append(("overhead", "Constants and least code", ipu.constants + ipu.code_low))
    parts.append(("maybe", "Temporaries and more code", ipu.high - sum(size for *_, size in parts)))
    limit = _tag("b", style=f"left:{capacity / scale:.3%}")
    return _tag("div", _box("room", 0, capacity / scale), *_stacked(parts, scale), limit, css="track")


def _timeline(plan: Plan) -> str:
    schedule = plan.schedule
    wanted = max(_MICRO_BATCHES_SHOWN, schedule.cycles_to_fill) if schedule.pipelined else 4
    shown = max(1, min(schedule.micro_batches, wanted, _MOST_SPANS // max(len(schedule.steps), 1)))
    spans = [span for span in schedule.spans(shown) if span.step.seconds]
    if not spans:
        return ""
    end = max(span.start + span.step.seconds for span in spans)
    rows = []
    for ipu in sorted({step.ipu for step in schedule.steps}):
        boxes = (
            _span_box(span, end)
            for span in spans
            if span.step.ipu == ipu and span.step.seconds > end * _VISIBLE_WIDTH
        )
        work = schedule.micro_batches * sum(step.seconds for step in schedule.steps if step.ipu == ipu)
        busy = _tag("span", f"{work / schedule.seconds:.0%} busy")
        rows.append((f"IPU {ipu}", _tag("div", _box("room", 0, 1), *boxes, css="track"), busy))
    count = f"{shown} of the {schedule.micro_batches}" if shown < schedule.micro_batches else f"All {shown}"
    note = f"{count} micro-batches of {'an update' if plan.training else 'a call'}, with widths from FLOPs."
    return _section(
        "Pipeline timeline" if schedule.pipelined else "Timeline, without pipelining",
        _chart(rows, {}),
        _note(f"{note} Over all of them the IPUs are busy {plan.busy_share:.0%} of the time."),
        legend={
            "forward": "Forward",
            **({"backward": "Backward and recomputation"} if plan.training else {}),
        },
    )


def _span_box(span: Span, end: float) -> _Html:
    kind, width = "backward" if span.step.backward else "forward", span.step.seconds / end
    hint = f"Stage {span.step.stage}, {kind}, micro-batch {span.micro_batch}"
    return _box(kind, span.start / end, width, hint, str(span.micro_batch) if width > _LABELLED_WIDTH else "")


def _stages(plan: Plan) -> str:
    rows = (
        [
            str(stage.stage),
            str(stage.ipu),
            _tag("code", wording.scope_list(stage.scopes)),
            wording.flops(stage.flops),
            str(stage.stash_depth),
        ]
        for stage in plan.stages
    )
    table = _table(["<Stage", "<IPU", "<Scopes", "Work for each micro-batch", "Stash depth"], rows)
    return _section("Stages", table, *([_note(wording.copies_note(plan))] if plan.copies else []))


def _scopes(plan: Plan) -> str:
    scopes = wording.largest_scopes(plan, _SCOPES_SHOWN)

    def row(scope: ScopeMemory) -> list[str]:
        parts = [(css, label, getattr(scope, css)) for css, label in PARTS.items()]
        track = _tag("div", *_stacked(parts, scopes[0].total), css="track")
        name, ipus = _tag("code", wording.printable(scope.scope)), ", ".join(map(str, scope.ipus))
        return [name, ipus, *(megabytes(size) for *_, size in parts), track]

    table = _table(["<Scope", "IPU", *PARTS.values(), "<"], map(row, scopes))
    return _section("Largest scopes", table) if scopes else ""


def _changes(plan: Plan) -> str:
    rows = (
        [_with_code(each.description), megabytes(each.saves), _verdict(each.verdict)] for each in plan.changes
    )
    table = _table(["<Change", "Saves", "Then"], rows)
    return _section("Changes that help", table, _note(wording.saving_note(plan))) if plan.changes else ""


def _quantized(plan: Plan) -> str:
    table = _table(
        ["<Weight", "Type", "Before", "After", "Error"], map(wording.quantized_row, plan.quantized)
    )
    return _section("Quantised weights", table) if plan.quantized else ""


def _split(plan: Plan) -> str:
    block = _tag("pre", plan.scopes_yaml())
    return "" if plan.split is None else _section("Automatic split", _note(wording.SPLIT_NOTE), block)


def _section(title: str, *content: str, legend: Mapping[str, str] | None = None) -> _Html:
    keys = (_tag("span", _tag("i", css=css), label) for css, label in (legend or {}).items())
    return _tag(
        "section", _tag("div", _tag("h2", title), _tag("div", *keys, css="legend"), css="heading"), *content
    )


def _chart(rows: Iterable[tuple[str, _Html, _Html]], ticks: Mapping[float, str]) -> _Html:
    cells = [cell for label, track, figure in rows for cell in (_tag("span", label), track, figure)]
    if ticks:
        labels = (_tag("span", text, style=f"left:{place:.3%}") for place, text in ticks.items())
        cells += [_tag("span"), _tag("div", *labels, css="axis")]
    return _tag("div", *cells, css="chart")


def _stacked(parts: Iterable[tuple[str, str, int]], scale: int) -> Iterable[_Html]:
    start = 0
    for css, label, size in parts:
        if size > 0:
            yield _box(css, start / scale, size / scale, f"{label}: {megabytes(size)}")
            start += size


def _box(css: str, left: float, width: float, hint: str = "", text: str = "") -> _Html:
    return _tag("i", text, css=css, style=f"left:{left:.3%};width:{width:.3%}", title=hint)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> _Html:
    """A header that starts with `<` marks a column of text."""
    styles = ["text" if header[0] == "<" else "" for header in headers]

    def line(name: str, cells: Iterable[str]) -> _Html:
        return _tag("tr", *(_tag(name, cell, css=css) for cell, css in zip(cells, styles)))

    return _tag(
        "table", line("th", (header.lstrip("<") for header in headers)), *(line("td", row) for row in rows)
    )


def _with_code(text: str) -> _Html:
    return _tag(
        "span", *(_tag("code", part) if index % 2 else part for index, part in enumerate(text.split("`")))
    )


def _verdict(verdict: str) -> _Html:
    return _tag("span", VERDICTS[verdict], css=f"verdict {verdict}")


def _note(text: str) -> _Html:
    return _tag("p", text, css="note")
