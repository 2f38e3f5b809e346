"""The terminal report, the page and the command."""

import json
from collections import OrderedDict
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from support.cli import run_cli
from support.plans import chain, meta_chain, plan_training
from support.small_models import emulated, mlp, rows
from torch import nn

import ipu_kit as ik

JOB = Path(__file__).parents[2] / "configs" / "auto_split.yaml"
AWKWARD = [
    "<script>alert(1)<script>",
    '"><img src=x onerror=y>',
    "[bold red]x[]",
    ":smile: &amp; #",
    "\x1b[2J\nend",
]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def awkward():
    model = nn.Sequential(OrderedDict((name, nn.Linear(6, 6)) for name in ["first", *AWKWARD]))
    return emulated(auto_split=True, num_ipus=6, scopes={"**": {"quantize": "int8"}}), model


def test_names_stay_text(awkward):
    strategy, model = awkward
    plan = strategy.plan(model, rows(2)[:1])
    page, text = Page(plan.to_html(title="</title><script>")), str(plan)
    assert page.tags.isdisjoint({"script", "img", "link", "iframe"})
    assert page.attributes <= {"lang", "charset", "name", "content", "class", "style", "title"}
    assert "url(" not in page.text and "@import" not in page.text
    for name in [*AWKWARD[:-1], r"\x1b[2J\nend"]:
        assert name in page.text and name in text
    assert "\x1b" not in text


def test_the_printed_block_pastes_whatever_the_names(awkward, tmp_path):
    strategy, model = awkward
    plan = strategy.plan(model, rows(2)[:1])
    (tmp_path / "cuts.yaml").write_text(str(plan)[str(plan).index("\nscopes:") :], encoding="utf-8")
    assert ik.IpuStrategy.from_yaml(tmp_path / "cuts.yaml").plan(model, rows(2)[:1]).stages == plan.stages


def test_the_dict_is_json_and_scopes_add_up():
    plan = plan_training(mlp(), rows(2), scopes={"blocks.1": {"ipu": 1}})
    data = plan.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [stage["scopes"] for stage in data["stages"]] == [
        ["embed", "blocks.0"],
        ["blocks.1", "blocks.2", "head", "loss"],
    ]
    outermost = [scope for scope in data["scopes"] if "." not in scope["scope"]]
    for part in ("weights", "gradients", "optimizer_state", "activations"):
        assert sum(scope[part] for scope in outermost) == sum(ipu[part] for ipu in data["ipus"])


def test_a_model_without_weights_or_work_has_reports():
    plan = emulated().plan(nn.ReLU(), (torch.zeros(2, 3),))
    assert "Likely fits" in str(plan) and "Likely fits" in Page(plan.to_html()).text


def test_a_page_that_cannot_be_written_is_an_error(tmp_path):
    with pytest.raises(ik.ConfigError, match="Cannot write the plan"):
        emulated().plan(chain(6, 2), rows(2)[:1]).to_html(tmp_path)


def test_the_command(tmp_path):
    small = "model.args.depth=4"
    shown = run_cli("plan", JOB, small, "--html", tmp_path / "out" / "plan.html")
    assert shown.code == 0
    assert all(words in shown.out for words in ("Likely fits", "Only the compiler decides", "█", "scopes:"))
    page = Page((tmp_path / "out" / "plan.html").read_text(encoding="utf-8")).text
    assert all(words in page for words in ("Memory on each IPU", "Pipeline timeline", "Largest scopes"))
    data = run_cli("plan", JOB, small, "--json").json
    assert (data["verdict"], [stage["ipu"] for stage in data["stages"]]) == ("likely_fits", [0, 1, 2, 3])


def test_weights_beyond_the_chip_are_said_to_be_our_limit():
    model, example = meta_chain(20_000, 20_000), (torch.zeros(1, 20_000),)
    plan = emulated().plan(model, example)
    (problem,) = emulated().check(model, example)
    for report in (" ".join(str(plan).split()), plan.to_html(), plan.to_dict()["notes"][0], problem.fix):
        assert "can stream weights" in report
    assert emulated().plan(meta_chain(8, 8), (torch.zeros(1, 8),)).notes == []


def test_the_busy_share_of_shards_comes_with_its_assumption():
    strategy = emulated(mesh=[2], scopes={"0": {"shard": {"weight": [0, -1]}}})
    plan = strategy.plan(meta_chain(8, 8), (torch.zeros(1, 8),))
    assert plan.busy_share == pytest.approx(0.5)
    assert "take turns" in plan.notes[0]
