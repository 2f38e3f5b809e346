"""Metrics, the best checkpoint, early stopping, TensorBoard, `init_from` and frozen weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.cli import MODEL, read_log, write_job
from support.ranks import on_ranks

from ipu_kit.errors import CheckpointError, ConfigError
from ipu_kit.job import infer, load_job, train
from ipu_kit.job.metrics import Tally
from ipu_kit.session.checkpoint import read_checkpoint

# A metric that is scripted by the log's length, so that it peaks at the second evaluation and ties at the third.
SCRIPTED = f"""{MODEL}
import pathlib
def scripted(values):
    log = pathlib.Path(__file__).parent / "run" / "eval.jsonl"
    def metric(outputs, labels):
        done = len(log.read_text().splitlines()) if log.exists() else 0
        return {{"score": values[done], "right": (outputs["output"].argmax(1) == labels).mean()}}
    return metric
"""
EARLY = {
    "epochs": 9,
    "output_dir": "run",
    "metrics": [{"factory": "model.py:scripted", "args": {"values": [1, 3, 3, 2, 9, 9]}}],
    "best": "score",
    "patience": 2,
    "keep_last": 1,
}


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_are_those_of_torchmetrics(classes):
    reference = pytest.importorskip("torchmetrics.functional")
    generator, tallies = torch.Generator().manual_seed(0), [Tally(), Tally()]
    scores = torch.randn(40, classes, generator=generator)
    labels = torch.randint(classes, (40,), generator=generator)
    labels[::7] = -100
    for tally, part in zip(tallies, (slice(13), slice(13, None))):
        tally.add_predictions({"logits": scores[part].numpy()}, labels[part].numpy(), False)
    task = (
        {"task": "binary"} if classes == 2 else {"task": "multiclass", "num_classes": 5, "average": "macro"}
    )
    expected = {
        name: getattr(reference, function)(scores.argmax(1), labels, ignore_index=-100, **task).item()
        for name, function in {"f1": "f1_score", "precision": "precision", "recall": "recall"}.items()
    }
    assert Tally.total(tallies).class_scores() == pytest.approx(expected)


@pytest.mark.parametrize("epochs_before_resume", [0, 3, 9])
def test_the_run_stops_early_and_keeps_its_best(tmp_path, epochs_before_resume):
    path = write_job(tmp_path, SCRIPTED, train=EARLY)
    if epochs_before_resume:
        train(load_job(path, [f"train.epochs={epochs_before_resume}"]))
    report = train(load_job(path), resume=True)
    assert (report["steps"], report["stopped_early"], report["best"]["step"]) == (24, True, 12)
    assert report["best"]["right"] == report["best"]["accuracy"]
    assert [record["step"] for record in read_log(tmp_path / "run" / "eval.jsonl")] == [6, 12, 18, 24]
    assert {path.name for path in (tmp_path / "run" / "checkpoints").iterdir()} == {"step-12", "step-24"}
    assert infer(load_job(path))["eval"]["loss"] == report["best"]["loss"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["train.best=acuracy"], "Did you mean 'accuracy'"),
        (["train.patience=1", "data.eval=null"], r"Set data\.eval"),
        (["train.init_from=nowhere"], "there is no folder"),
    ],
)
def test_mistakes_show_before_training(tmp_path, overrides, expected):
    with pytest.raises(ConfigError, match=expected):
        train(load_job(write_job(tmp_path), overrides))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_tensorboard_has_each_point_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    path, keys = (
        write_job(tmp_path),
        ["train.report_to=tensorboard", "train.checkpoint_every=2", "train.metrics=f1"],
    )
    shutil.rmtree(train(load_job(path, [*keys, "train.steps=3"]))["checkpoint"])
    report = train(load_job(path, [*keys, "train.steps=5"]), resume=True)
    curves = events.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    logged = [
        (record["step"], pytest.approx(record["loss"]))
        for record in read_log(tmp_path / "run" / "metrics.jsonl")
    ]
    assert [(point.step, point.value) for point in curves.Scalars("train/loss")] == logged
    assert [point.value for point in curves.Scalars("eval/f1")] == [pytest.approx(report["eval"]["f1"])]


def test_init_from_takes_the_weights_alone(tmp_path):
    path = write_job(tmp_path)
    first = train(load_job(path))
    start = ["optimizer={name: sgd, lr: 0}", "train.steps=1", f"train.init_from={tmp_path / 'run'}"]
    second = train(load_job(path, [*start, f"train.output_dir={tmp_path / 'second'}"]))
    assert (second["steps"], second["eval"]) == (1, first["eval"])
    with pytest.raises(ConfigError, match="this run's own"):
        train(load_job(path, start), overwrite=True)


FROZEN = MODEL.replace("Linear(6, 12)", "Linear(6, 12).requires_grad_(False)")


def test_frozen_weights_are_stored_once_and_move_with_the_run(tmp_path):
    path = write_job(tmp_path, FROZEN)
    whole = read_checkpoint(train(load_job(path, ["train.steps=4"]))["checkpoint"]).weights
    train(load_job(path, ["train.steps=2", "train.checkpoint_every=1"]), overwrite=True)
    last = Path(train(load_job(path, ["train.steps=4"]), resume=True)["checkpoint"])
    (shared,) = (tmp_path / "run" / "frozen").iterdir()
    assert set(load_file(last / "weights.safetensors")) == {"3.weight", "3.bias"}
    torch.testing.assert_close(
        {**load_file(shared), **load_file(last / "weights.safetensors")}, whole, atol=0, rtol=0
    )

    moved = Path(shutil.copytree(tmp_path / "run", tmp_path / "moved"))
    alone = Path(shutil.copytree(last, tmp_path / "alone"))
    assert set(read_checkpoint(moved / "checkpoints" / last.name).weights) == set(whole)
    with pytest.raises(CheckpointError, match="put that file into the checkpoint's folder") as caught:
        read_checkpoint(alone)
    assert not caught.value.damaged
    shutil.copy(shared, alone)
    assert set(read_checkpoint(alone).weights) == set(whole)
    shared.write_bytes(shared.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match="checksum differs"):
        read_checkpoint(last)


def test_two_ranks_choose_one_best_and_share_the_frozen_weights(tmp_path):
    keys = ["train.best=f1", "train.keep_last=1"]
    single, path = (write_job(tmp_path / name, FROZEN) for name in ("one", "two"))
    expected = train(load_job(single, [*keys, "strategy.replicated_graph_count=2"]))["best"]
    first, second = on_ranks(2, tmp_path / "ranks", lambda _: train(load_job(path, keys))["best"])
    assert first == second
    weights = [read_checkpoint(best.pop("checkpoint")).weights for best in (first, expected)]
    torch.testing.assert_close(*weights)
    assert first == pytest.approx(expected, abs=1e-5)


def test_a_slip_in_a_custom_metric_costs_no_steps(tmp_path):
    path = write_job(tmp_path, SCRIPTED, train=EARLY)
    with pytest.raises(ConfigError, match="Did you mean 'score'"):
        train(load_job(path, ["train.best=scor"]))
    assert train(load_job(path), resume=True)["resumed_from"] == 6


def test_a_checkpoint_with_frozen_weights_of_format_2_opens():
    fixture = Path(__file__).parents[1] / "data" / "checkpoint-format-2"
    checkpoint = read_checkpoint(fixture / "step-1")
    assert json.loads((fixture / "step-1" / "meta.json").read_text())["format_version"] == 2
    assert {name: tensor.tolist() for name, tensor in checkpoint.weights.items()} == {
        "weight": [[1, 2]],
        "bias": [2],
    }
