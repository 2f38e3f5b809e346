"""Plans Graphcore's benchmark configurations and the profiled models, and prints the tables of docs/planning.md.

It fails if a configuration that is known to fit is called too large, or a range misses its profile.
"""

from __future__ import annotations

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import reference_models as models

import ipu_kit as ik

MB = 10**6


def show(name: str, plan: ik.Plan) -> None:
    low, high = (max(getattr(ipu, bound) for ipu in plan.ipus) / MB for bound in ("low", "high"))
    print(f"| {name} | {len(plan.ipus)} | {low:,.0f} | {high:,.0f} | `{plan.verdict}` |", flush=True)


def main() -> int:
    misses = []
    print("| Configuration | IPUs | Low, MB | High, MB | Verdict |\n|---|--:|--:|--:|---|")
    for name, config in models.KNOWN_GOOD.items():
        strategy, arguments = models.rebuilt(config)
        plan = strategy.plan(**arguments)
        show(name, plan)
        misses += [name] * (plan.verdict == "too_large" or bool(plan.problems))

    bert = models.on_meta(models.squad_bert, **models.BERT_LARGE)
    plan = ik.IpuStrategy().plan(**models.training(bert, (models.tokens(1, 128),) * 2, "adam"))
    show("BERT-large, Adam, fp32 (cannot fit)", plan)
    misses += ["BERT-large in fp32"] * (plan.verdict != "too_large")

    print("\n| Model | Low, MB | Profile, MB | High, MB |\n|---|--:|--:|--:|")
    for name, ipu in models.profiled_ranges().items():
        total = models.PROFILED_TOTALS[name]
        print(f"| {name} | {ipu.low / MB:.0f} | {total / MB:.0f} | {ipu.high / MB:.0f} |")
        misses += [name] * (not ipu.low <= total <= ipu.high)
    if misses:
        print(f"\nMissed: {', '.join(misses)}")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
