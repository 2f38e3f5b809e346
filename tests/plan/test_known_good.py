"""Real configurations and profiles. scripts/known_good_plans.py runs all of them."""

from support import reference_models as models

import ipu_kit as ik
from ipu_kit.prepare.advice import make_plan
from ipu_kit.prepare.frontend import capture, lower
from ipu_kit.prepare.request import Request


def test_gpt2_fits_and_is_split_no_worse_than_by_graphcore():
    config = models.KNOWN_GOOD["gpt2-small-1024"]
    strategy, arguments = models.rebuilt(config)
    lowered = lower(strategy, capture(strategy, Request(**arguments)))
    uncut = {
        pattern: given
        for pattern, given in strategy.scopes.items()
        if pattern not in models.vendor_cuts(config)
    }
    theirs, ours = (
        make_plan(strategy, lowered),
        make_plan(strategy.copy(auto_split=True, scopes=uncut), lowered),
    )
    assert "too_large" not in (theirs.verdict, ours.verdict)
    assert max(stage.flops for stage in ours.stages) <= max(stage.flops for stage in theirs.stages)
    assert ours.busy_share >= theirs.busy_share - 1e-9


def test_bert_large_with_adam_in_fp32_is_too_large_for_one_ipu():
    bert = models.on_meta(models.squad_bert, **models.BERT_LARGE)
    (problem,) = ik.IpuStrategy().check(**models.training(bert, (models.tokens(1, 128),) * 2, "adam"))
    assert problem.kind == "memory"
    assert "auto_split" in problem.fix


def test_the_ranges_contain_the_profiled_totals():
    for name, ipu in models.profiled_ranges().items():
        assert ipu.low <= models.PROFILED_TOTALS[name] <= ipu.high < 2 * models.PROFILED_TOTALS[name]
