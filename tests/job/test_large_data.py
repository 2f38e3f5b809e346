"""Data that stays in its file, and what is found in it before the compile."""

import os
import tracemalloc

import numpy as np
import onnx.parser
import pytest
import torch
from support.cli import MODEL, rows, run_cli, write_job

from ipu_kit import ConfigError
from ipu_kit.job import infer, load_job
from ipu_kit.job.data import array_files, splits
from ipu_kit.job.data.array_files import ArrayWriter, read_arrays
from ipu_kit.job.data.order import Position, RowOrder
from ipu_kit.job.data.splits import ArraySplit, Rows
from ipu_kit.job.exporting import export

CODE = f"""{MODEL}
import faulthandler, os

class Filling(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.nan_to_num())

def convolution():
    return torch.nn.Sequential(torch.nn.Conv2d(1, 3, 2), torch.nn.Flatten())

class Dying(torch.utils.data.Dataset):
    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if index == 30 and torch.utils.data.get_worker_info():
            faulthandler.disable()
            os.kill(os.getpid(), self.number)
        return torch.ones(6), 1
"""


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(array_files, "BLOCK_BYTES", 200)
    monkeypatch.setattr(splits, "BLOCK_BYTES", 200)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, np.save])
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_mapped_rows_are_the_saved_ones(tmp_path, small_blocks, save, arrange):
    x, chosen = np.random.RandomState(0).randn(40, 3, 2), np.array([39, 0, 7, 7])
    with (tmp_path / "rows").open("wb") as file:
        save(file, arrange(x))
    arrays = read_arrays("data", tmp_path / "rows")
    assert isinstance(arrays["arr_0"], array_files.MappedArray)
    taken = ArraySplit("data", arrays).take(Rows(chosen, chosen))["arr_0"]
    assert taken.dtype.isnative and np.array_equal(taken, x[chosen])


def test_a_mapped_file_that_is_damaged_or_rewritten_is_refused(tmp_path, small_blocks):
    path = tmp_path / "rows.npz"
    np.savez(path, x=np.zeros(4000))
    whole, array = path.read_bytes(), read_arrays("data", path)["x"]
    np.savez(path, x=np.zeros(3))
    with pytest.raises(ConfigError, match="was changed while"):
        array[np.arange(4000)]
    path.write_bytes(whole[:20000] + b"\1" + whole[20001:])
    with pytest.raises(ConfigError, match="damaged"):
        read_arrays("data", path)


def test_batches_are_written_as_numpy_would_join_them(tmp_path):
    whole = {"a": np.arange(14).reshape(7, 2), "b": np.random.rand(2, 3, 7, 4), "c": np.arange(21) % 2 == 0}
    with ArrayWriter(7, tmp_path, {"b": 2}) as writer:
        for start, stop in ((0, 3), (3, 6), (6, 7)):
            parts = whole["a"][start:stop], whole["b"][:, :, start:stop], whole["c"][3 * start : 3 * stop]
            writer.append(dict(zip(whole, parts)), stop - start)
        writer.save(tmp_path / "out", {name: name for name in whole})
    np.testing.assert_equal(dict(np.load(tmp_path / "out")), whole)
    assert os.listdir(tmp_path) == ["out"]


def test_the_order_of_rows_is_numpys_permutation():
    expected = np.random.RandomState(np.random.SeedSequence([5, 0]).generate_state(4)).permutation(300)
    assert next(RowOrder(300, 300, 5).calls(Position(), 1, 1)).indices.tolist() == expected.tolist()


def test_neither_export_nor_infer_holds_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(splits, "BLOCK_BYTES", 1 << 18)
    model = {"factory": "torch.nn:LayerNorm", "args": {"normalized_shape": 1024}}
    path = write_job(tmp_path, model=model, loss=None, optimizer=None, data={"eval": "eval.npz"})
    x = np.random.RandomState(0).rand(4096, 1024).astype("f4")
    np.savez(tmp_path / "eval.npz", x)
    job = load_job(path, ["strategy.micro_batch_size=32"])
    export(job, tmp_path / "warm")
    tracemalloc.start()
    try:
        export(job, tmp_path / "b")
        output = infer(load_job(tmp_path / "b" / "job.yaml"))["output"]
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(
        np.load(output)["output"], torch.layer_norm(torch.tensor(x), [1024]), atol=1e-5
    )


@pytest.mark.parametrize("name", ["train", "eval"])
def test_nan_is_a_problem_unless_the_model_can_deal_with_it(tmp_path, small_blocks, name):
    job, data = write_job(tmp_path, CODE), rows(50)
    data["x"][[31, 44], 2] = np.nan
    np.savez(tmp_path / f"{name}.npz", **data)
    finding = f"data.{name}: the array 'x' holds NaN in row 31 and 1 more."
    (problem,) = run_cli("check", job, "--json").json["problems"]
    assert (problem["kind"], problem["message"]) == ("data", finding)
    result = run_cli(
        "check", job, "model={factory: 'model.py:Filling', args: {in_features: 6, out_features: 3}}"
    )
    assert result.code == 0 and finding in result.err


def test_a_label_out_of_range_is_found_in_any_block(tmp_path, small_blocks):
    job, data = write_job(tmp_path), rows(50)
    data["y"][[3, 47]] = -100, -1
    np.savez(tmp_path / "train.npz", **data)
    assert "-1" in run_cli("check", job, "--json").json["problems"][0]["message"]


def test_uint8_images_are_named(tmp_path):
    job = write_job(tmp_path, CODE, model={"factory": "model.py:convolution"}, data={"train": "train.npz"})
    np.savez(tmp_path / "train.npz", x=np.ones((9, 1, 2, 2), "u1"), y=np.ones(9, "i8"))
    (problem,) = run_cli("check", job, "--json").json["problems"]
    assert "uint8" in problem["message"] and "255" in problem["fix"]


@pytest.mark.parametrize("model", ["{bundle: b}", "{onnx: m.onnx}"])
def test_a_graph_is_not_compiled_for_rows_that_it_would_refuse(tmp_path, model):
    job = write_job(tmp_path)
    run_cli("export", job, "-o", tmp_path / "b")
    text = '<ir_version: 6, opset_import: ["": 11]> g (float[4, 6] x) => (float[4, 6] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    np.savez(tmp_path / "bytes.npz", np.ones((9, 6), "u1"))
    result = run_cli("infer", job, f"model={model}", "-i", tmp_path / "bytes.npz")
    assert (
        result.code == 1 and "gives uint8 to the float input" in result.err and "Compiling" not in result.err
    )


def test_boolean_labels_have_an_accuracy(tmp_path):
    job, data, found = write_job(tmp_path), rows(21), []
    for dtype in ("bool", "int64"):
        np.savez(tmp_path / "eval.npz", x=data["x"], y=(data["y"] > 0).astype(dtype))
        found.append(infer(load_job(job))["eval"]["accuracy"])
    assert found[0] == found[1] > 0


@pytest.mark.parametrize("section", ["strategy", "eval_strategy"])
def test_a_micro_batch_far_above_the_rows_is_a_config_problem(tmp_path, section):
    result = run_cli("check", write_job(tmp_path), f"{section}.micro_batch_size=1000000000")
    assert result.code == 2 and "micro_batch_size is 1,000,000,000, but data." in result.out


@pytest.mark.parametrize(("number", "code"), [(9, 75), (6, 1)])
def test_a_killed_worker_is_worth_a_requeue_and_a_crash_is_not(tmp_path, number, code):
    data = {"factory": "model.py:Dying", "args": {"number": number}, "workers": 1}
    result = run_cli("train", write_job(tmp_path, CODE, data=data))
    assert result.code == code and "worker" in result.err
