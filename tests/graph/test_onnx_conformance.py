"""ONNX's own node tests, a published model, and the manual's list of operators."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.lowering import assert_matches_onnxruntime

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_the_list_of_operators_is_current():
    script = runpy.run_path(str(SCRIPTS / "operator_docs.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["render"](page), "Run scripts/operator_docs.py."


@pytest.mark.skipif(
    onnx.defs.onnx_opset_version() < 29, reason="ONNX has since corrected some expected values"
)
def test_plain_node_tests():
    script = runpy.run_path(str(SCRIPTS / "onnx_node_tests.py"))
    names = {outcome: [] for outcome in script["OUTCOMES"]}
    for case in script["node_tests"]("^(?!.*_expanded)"):
        names[script["run_case"](case)[0]].append(case.name)
    assert not names["wrong"]
    # Which side of a test's tolerance a rounding falls on can differ between processors.
    assert len(names["passed"]) + len(names["rounded"]) >= 1308
    assert len(names["rounded"]) <= 25


@pytest.mark.pretrained
def test_published_minilm_matches_onnxruntime():
    hub = pytest.importorskip("huggingface_hub")
    model = onnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 16))
    mask = (np.arange(16) < np.array([[16], [9]])).astype(np.int64)
    assert_matches_onnxruntime(model, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 1 - mask})
