"""Rewrites the generated end of docs/operators.md from the lowering rules.

python scripts/operator_docs.py
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path

from ipu_kit.graph.lowering.foreign import GRAPHCORE_OPERATORS
from ipu_kit.graph.lowering.rules import RULES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
MARK = "<!-- The rest is written by scripts/operator_docs.py. -->\n"


def _listed(ops: Iterable[str]) -> str:
    return ", ".join(sorted(ops))


def render(page: str) -> str:
    """`page`, with what follows the mark made anew."""
    by_note: dict[str, list[str]] = {}
    for op, rule in sorted(RULES.items()):
        by_note.setdefault(rule.note, []).append(op)
    free = by_note.pop("")
    rows = "\n".join(f"| {_listed(ops)} | {note} |" for note, ops in by_note.items())
    sections = [
        "### Without limits",
        textwrap.fill(_listed(free), 110),
        "### With limits",
        f"| operator | limits |\n|---|---|\n{rows}",
        "### Domain `ai.graphcore`",
        textwrap.fill(_listed(GRAPHCORE_OPERATORS), 110),
    ]
    return page.partition(MARK)[0] + MARK + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
