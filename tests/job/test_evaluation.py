"""Evaluation and inference see the rows as eager PyTorch would, however they are saved or batched."""

import logging

import numpy as np
import pytest
import torch
from support.cli import read_log, rows, run_cli, write_job

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.job import infer, load_job, train
from ipu_kit.job.workload import Workload

TWO_INPUTS = """
import torch

class build(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, a, b):
        return super().forward(a - 2 * b)
"""


@pytest.mark.parametrize("size", [1, 4, 32])
def test_ignored_labels_do_not_dilute_the_loss(tmp_path, size):
    path, data = write_job(tmp_path), rows(21)
    data["y"][[0, 1, 2, 3, 5, 9, 20]] = -100
    np.savez(tmp_path / "eval.npz", **data)
    job = load_job(path, [f"eval_strategy.micro_batch_size={size}"])
    x, y = map(torch.from_numpy, data.values())
    expected = torch.nn.functional.cross_entropy(Workload(job).model(x), y).item()
    result = infer(job)
    assert result["eval"]["loss"] == pytest.approx(expected, abs=1e-6)
    assert np.load(result["output"])["loss"] == pytest.approx(expected, abs=1e-6)


def test_arrays_saved_in_another_order_reach_the_inputs_that_they_did_in_training(tmp_path):
    path, u, v, y = write_job(tmp_path, TWO_INPUTS), rows(9)["x"], rows(9, 1)["x"], rows(9)["y"]
    np.savez(tmp_path / "train.npz", u=u, v=v, y=y)
    np.savez(tmp_path / "eval.npz", v=v, u=u, y=y)
    expected = Workload(load_job(path)).model(torch.from_numpy(u), torch.from_numpy(v)).detach()
    np.testing.assert_allclose(np.load(infer(load_job(path))["output"])["output"], expected, atol=1e-6)


@pytest.mark.parametrize(("split", "label"), [("train", 3), ("eval", -1)])
def test_a_label_out_of_range_in_any_row_is_found_before_the_old_run_goes(tmp_path, split, label):
    path, data = write_job(tmp_path), rows(50)
    checkpoint = train(load_job(path))["checkpoint"]
    data["y"][[30, 47]] = -100, label
    np.savez(tmp_path / f"{split}.npz", **data)
    (problem,) = run_cli("check", path, "--json").json["problems"]
    assert f"holds {label}, but the loss takes only 0 to 2" in problem["message"]
    with pytest.raises(ModelError, match="on data.eval" if split == "eval" else "holds 3"):
        train(load_job(path), overwrite=True)
    assert [str(kept) for kept in (tmp_path / "run" / "checkpoints").iterdir()] == [checkpoint]


def test_stochastic_rounding_leaves_the_metrics_alone(tmp_path):
    rounding = ["strategy.enable_fp16=true", "strategy.enable_stochastic_rounding=true", "train.eval_every=4"]
    job = load_job(write_job(tmp_path), rounding)
    assert train(job)["eval"] == infer(job)["eval"]


def test_paths_may_be_text_and_other_things_are_named(tmp_path):
    path = write_job(tmp_path)
    job = load_job(path, ["optimizer.betas=0.5,0.6"])
    checkpoint, output = train(job)["checkpoint"], str(tmp_path / "out.npz")
    assert infer(job, checkpoint=checkpoint, rows=str(tmp_path / "train.npz"), output=output)["rows"] == 50
    with pytest.raises(ConfigError, match="`rows` must be a path"):
        infer(job, rows=np.zeros(3))
    with pytest.raises(ConfigError, match="load_job"):
        train(str(path))


def test_a_changed_model_and_a_cache_miss_are_told(tmp_path, caplog):
    path, cache = write_job(tmp_path), f"strategy.cache_path={tmp_path / 'cache'}"
    train(load_job(path, [cache]))
    with caplog.at_level(logging.INFO, "ipu_kit"):
        infer(load_job(path, [cache, "model.args.dropout=0.5", "eval_strategy.micro_batch_size=3"]))
    assert "dropout unset -> 0.5" in caplog.text
    assert "cache miss: " in caplog.text


def test_a_garbled_line_does_not_cost_the_lines_after_it(tmp_path):
    path, log = write_job(tmp_path), tmp_path / "run" / "metrics.jsonl"
    train(load_job(path, ["train.steps=4"]))
    log.write_text("garbled\n" + log.read_text())
    train(load_job(path, ["train.steps=6"]), resume=True)
    log.write_text(log.read_text().partition("\n")[2])
    assert [record["step"] for record in read_log(log)] == [1, 2, 3, 4, 5, 6]
