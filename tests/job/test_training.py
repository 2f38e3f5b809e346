import errno
import logging
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support.cli import MODEL, read_log, rows, write_job

from ipu_kit.errors import CheckpointError, ConfigError, ModelError
from ipu_kit.job import infer, load_job, train
from ipu_kit.job.folder import RunFolder
from ipu_kit.job.workload import Workload

NOISY = {"factory": "model.py:build", "args": {"dropout": 0.3}}


def run(path, *overrides, **flags):
    return train(load_job(path, overrides, purpose="train"), **flags)


def weights(result):
    return safetensors.torch.load_file(f"{result['checkpoint']}/weights.safetensors")


def steps_saved(path):
    return list(RunFolder(path.parent / "run").checkpoints())


def test_a_job_equals_a_plain_torch_loop(tmp_path):
    path = write_job(
        tmp_path,
        data={"train": "train.npz", "eval": "eval.npz", "shuffle": False},
        optimizer={
            "name": "adamw",
            "lr": 0.02,
            "weight_decay": 0.3,
            "groups": [{"params": ["*.bias"], "lr": 0.1}],
        },
        schedule="cosine",
        strategy={
            "micro_batch_size": 2,
            "replicated_graph_count": 2,
            "max_grad_norm": 0.3,
            "device": "emulator",
        },
        eval_strategy={"micro_batch_size": 5, "accumulation_factor": 1},
        train={"epochs": 2, "global_batch_size": 12, "output_dir": "run", "eval_every": 3},
    )
    result = run(path)

    model = Workload(load_job(path)).model
    groups = [
        {"params": [model[0].bias, model[3].bias], "lr": 0.1},
        {"params": [model[0].weight, model[3].weight]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.02, weight_decay=0.3)
    scheduler, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8), []
    x, y = map(torch.from_numpy, rows(50).values())
    for start in [0, 12, 24, 36] * 2:
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x[start : start + 12]), y[start : start + 12]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()

    torch.testing.assert_close(weights(result), dict(model.state_dict()), atol=1e-5, rtol=0)
    log = read_log(tmp_path / "run" / "metrics.jsonl")
    assert [record["step"] for record in log] == list(range(1, 9))
    assert [record["loss"] for record in log] == pytest.approx([loss.item() for loss in losses], abs=1e-5)
    x, y = map(torch.from_numpy, rows(21, seed=1).values())
    expected = {
        "loss": torch.nn.functional.cross_entropy(model(x), y).item(),
        "accuracy": (model(x).argmax(1) == y).double().mean().item(),
        "rows": 21,
    }
    assert result["eval"] == pytest.approx(expected, abs=1e-5)
    assert [record["step"] for record in read_log(tmp_path / "run" / "eval.jsonl")] == [3, 6, 8]

    predicted = infer(load_job(path))
    assert predicted["eval"] == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(np.load(predicted["output"])["output"], model(x).detach(), atol=1e-5)


def test_evaluating_saving_and_batches_per_step_leave_the_run_as_it_is(tmp_path):
    plain = run(write_job(tmp_path / "a", model=NOISY))
    path = write_job(tmp_path / "b", model=NOISY)
    busy = run(
        path,
        "train.eval_every=2",
        "train.checkpoint_every=4",
        "train.keep_last=2",
        "strategy.batches_per_step=3",
    )
    torch.testing.assert_close(weights(busy), weights(plain), atol=1e-6, rtol=0)
    assert steps_saved(path) == [9, 12]
    with pytest.raises(ConfigError, match=r"Set train\.steps to 6"):
        run(path, "strategy.batches_per_step=3", "train.steps=5", overwrite=True)
    assert steps_saved(path) == [9, 12]


@pytest.fixture
def finished(tmp_path):
    train_keys = {"steps": 9, "checkpoint_every": 3, "eval_every": 3, "output_dir": "run"}
    path = write_job(tmp_path, model=NOISY, schedule="linear", train=train_keys)
    return path, run(path)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(finished, damage, caplog):
    path, first = finished
    folder = path.parent / "run"
    before = weights(first), (folder / "metrics.jsonl").read_text(), (folder / "eval.jsonl").read_text()
    file = folder / "checkpoints" / "step-9" / "optimizer.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    (folder / "eval.jsonl").write_text(before[2].splitlines(keepends=True)[0] + '{"step": 6, "lo')
    with caplog.at_level(logging.WARNING):
        second = run(path, resume=True)
    assert "step-9" in caplog.text and "changed" not in caplog.text
    assert second["resumed_from"] == 6
    torch.testing.assert_close(weights(second), before[0], atol=0, rtol=0)
    assert ((folder / "metrics.jsonl").read_text(), (folder / "eval.jsonl").read_text()) == before[1:]


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_afresh(finished):
    path, _ = finished
    for file in path.parent.glob("run/checkpoints/*/meta.json"):
        file.write_text("{")
    with pytest.raises(CheckpointError, match="--overwrite"):
        run(path, resume=True)
    assert len(read_log(path.parent / "run" / "metrics.jsonl")) == 9


def test_a_run_is_only_replaced_when_asked(finished):
    path, first = finished
    with pytest.raises(ConfigError, match="--resume"):
        run(path)
    again = run(path.parent / "run" / "job.yaml", resume=True)
    assert (again["steps"], again["loss"], again["eval"]) == (9, first["loss"], first["eval"])
    with pytest.raises(ConfigError, match="your own"):
        run(path, f"train.output_dir={path.parent}", overwrite=True)
    assert run(path, "train.steps=2", overwrite=True)["steps"] == 2
    assert steps_saved(path) == [2]
    assert len(read_log(path.parent / "run" / "metrics.jsonl")) == 2


def test_a_resume_takes_another_placement_and_says_what_changed(tmp_path, caplog):
    expected = run(write_job(tmp_path / "a"))
    path = write_job(tmp_path / "b")
    run(path, "train.steps=4", resume=True)
    changes = [
        "strategy.accumulation_factor=1",
        "strategy.replicated_graph_count=2",
        "strategy.scopes.3.ipu=1",
    ]
    torch.testing.assert_close(
        weights(run(path, *changes, resume=True)), weights(expected), atol=1e-5, rtol=0
    )
    assert "strategy.accumulation_factor 2 -> 1" in caplog.text


def test_a_new_learning_rate_wins_over_the_checkpoints(finished):
    path, first = finished
    frozen = run(path, "train.steps=12", "optimizer.lr=0", resume=True)
    torch.testing.assert_close(weights(frozen), weights(first), atol=0, rtol=0)


def test_a_non_finite_loss_stops_the_run_at_the_last_good_checkpoint(tmp_path):
    keys = {"epochs": 1, "checkpoint_every": 1, "keep_last": 1, "output_dir": "run"}
    path = write_job(tmp_path, data={"train": "train.npz", "shuffle": False}, train=keys)
    data = rows(50)
    data["x"][25] = np.inf
    np.savez(tmp_path / "train.npz", **data)
    with pytest.raises(ModelError, match=r"nan at step 4.*step-3"):
        run(path)
    assert steps_saved(path) == [3]
    assert len(read_log(tmp_path / "run" / "metrics.jsonl")) == 3


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    code = (
        MODEL
        + "def loss():\n    return lambda output, target: (output * 0).sum().sqrt() + 0 * target.sum()\n"
    )
    path = write_job(tmp_path, code, loss={"factory": "model.py:loss"})
    with pytest.raises(ModelError, match="not finite after step 1"):
        run(path, "train.checkpoint_every=1")
    assert steps_saved(path) == []


def test_a_full_disk_damages_nothing(finished, monkeypatch):
    path, first = finished
    expected = weights(first)
    shutil.rmtree(first["checkpoint"])

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(CheckpointError, match="No space left"):
            run(path, "train.keep_last=1", resume=True)
    assert steps_saved(path) == [3, 6]
    torch.testing.assert_close(weights(run(path, resume=True)), expected, atol=0, rtol=0)


def test_two_jobs_cannot_share_a_folder(tmp_path):
    path = write_job(tmp_path)
    with RunFolder(tmp_path / "run").locked(), pytest.raises(ConfigError, match="Another job"):
        run(path, resume=True)


def test_too_few_rows_for_one_update(tmp_path):
    with pytest.raises(ConfigError, match=r"50 rows.*64 \(micro_batch_size 32 x accumulation_factor 2"):
        run(write_job(tmp_path), "strategy.micro_batch_size=32")


OWN_LOSS = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 3)

    def forward(self, y, x):
        scores = self.layer(x)
        return scores, torch.nn.functional.cross_entropy(scores, y)
"""


def test_a_model_with_its_own_loss_takes_float64_arrays_by_name(tmp_path):
    path = write_job(tmp_path, OWN_LOSS, model={"factory": "model.py:Model"}, loss=None, target="y")
    np.savez(tmp_path / "train.npz", **{**rows(50), "x": rows(50)["x"].astype(np.float64)})
    result = run(path, "train.epochs=10")
    assert result["eval"]["accuracy"] > 0.7
    assert result["eval"]["loss"] < 0.7


def test_an_onnx_file_trains_like_its_torch_model(tmp_path):
    onnx = pytest.importorskip("onnx")
    path = write_job(tmp_path)
    state = Workload(load_job(path)).model.state_dict()
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N, 6] features) => (float[N, 3] scores) {'
        "a = Gemm<transB=1>(features, w0, b0) b = Tanh(a) scores = Gemm<transB=1>(b, w3, b3) }"
    )
    for name, value in state.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name[2] + name[0]))
    onnx.save(graph, tmp_path / "model.onnx")
    expected = run(path)
    result = run(path, "model={onnx: model.onnx}", overwrite=True)
    assert result["eval"] == pytest.approx(expected["eval"], abs=1e-5)


RECURRENT = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(2, 4, num_layers=2, batch_first=True)

    def forward(self, x):
        steps, state = self.gru(x.reshape(-1, 3, 2))
        return {"steps": steps, "state": state, "mean": x.mean(0)}
"""


def test_inference_joins_each_output_on_its_own_batch_axis(tmp_path):
    job = load_job(
        write_job(tmp_path, RECURRENT, model={"factory": "model.py:Model"}, loss=None, optimizer=None)
    )
    expected = Workload(job).model(torch.from_numpy(rows(21, seed=1)["x"]))
    found = {name: torch.from_numpy(array) for name, array in np.load(infer(job)["output"]).items()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
