"""Each operator that ipu_kit can emit has its limits in `spec` and its traits in `graph.ops`."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
from support.lowering import lowered, make_model, normal

from ipu_kit import spec
from ipu_kit.graph import lowering, ops
from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.shapes import GRAPHCORE_TYPED
from ipu_kit.graph.validate import violations

LIMITS = spec.popart_limits()


def named_in_calls():
    for path in Path(lowering.__file__).parents[2].rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "lowering" not in source and "Emitter" not in source:
            continue
        for call in ast.walk(ast.parse(source)):
            method = isinstance(call, ast.Call) and getattr(call.func, "attr", "")
            if method in ("op", "multi_op", "graphcore", "arithmetic") and isinstance(
                call.args[0], ast.Constant
            ):
                yield call.args[0].value


def test_every_emitted_operator_has_limits_and_traits():
    emitted = set(named_in_calls())
    assert len(emitted) > 50
    assert not (emitted | GRAPHCORE_TYPED) - LIMITS["ops"].keys()
    assert not LIMITS["ops"].keys() - ops.CLASSIFIED


def test_the_limits_are_well_formed():
    for op, entry in LIMITS["ops"].items():
        assert spec.operator(op) or spec.operator(op, spec.GRAPHCORE_DOMAIN)
        assert entry["source"]
        assert entry.keys() <= LIMITS["format"].keys()
        assert set(entry["inputs"]) <= LIMITS["element_types"].keys()


def small_graph():
    return lowered(make_model("a = Relu(x) y = Tanh(a)", {"x": normal(2)}))


def test_an_operator_without_limits_cannot_be_emitted():
    with pytest.raises(Unsupported, match="PRelu"):
        Emitter(small_graph()).op("PRelu", ["x", "x"])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is defined"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "defined twice"),
        (lambda graph: graph.types.pop("a"), "has no type"),
        (lambda graph: graph.nodes.pop(), "never defined"),
        (lambda graph: graph.nodes.append(replace(graph.nodes.pop(), op="PRelu")), "missing from"),
    ],
)
def test_validation_finds_a_malformed_graph(damage, words):
    graph = small_graph()
    assert not list(violations(graph))
    damage(graph)
    (found,) = violations(graph)
    assert words in found
