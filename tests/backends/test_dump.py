import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import ipu_kit as ik
from ipu_kit import emulator
from ipu_kit.graph import onnx_export

X, Y = torch.randn(2, 4), torch.randn(2, 3)


def train(**options):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    strategy = ik.IpuStrategy(device="emulator", **options)
    return strategy.build(model, (X, Y), loss=torch.nn.MSELoss(), optimizer=optimizer)


def test_each_compile_leaves_a_folder_and_a_dump_is_no_part_of_the_cache_key(tmp_path, monkeypatch):
    train(cache_path=tmp_path / "cache", dump_dir=tmp_path / "dump").close()
    monkeypatch.setenv("IPU_KIT_DUMP_DIR", str(tmp_path / "dump"))
    with train(cache_path=tmp_path / "cache") as session:
        assert session.cache_status.hit
    first, second = (
        json.loads((path / "program.json").read_text()) for path in (tmp_path / "dump").iterdir()
    )
    assert first == second
    assert {"anchors", "batches_per_step", "loss", "optimizer", "options", "patterns"} < first.keys()
    assert first["num_ipus"] == 1
    assert first["variables"]["bias"] == ["float32", [3]]
    assert len(first["variables"]) == 4


def test_a_refused_graph_is_dumped(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise emulator.popart_exception("refused")

    monkeypatch.setattr(emulator, "TrainingSession", refuse)
    with pytest.raises(ik.IpuKitError, match="refused"):
        train(dump_dir=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["model.onnx", "program.json"]


def test_a_dump_with_external_data_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "INLINE_LIMIT", 0)
    model = torch.nn.Linear(4, 3)
    ik.IpuStrategy(device="emulator", dump_dir=tmp_path / "dump").build(model, X).close()
    shutil.move(str(next((tmp_path / "dump").iterdir())), tmp_path / "moved")
    runner = onnxruntime.InferenceSession(onnx.load(str(tmp_path / "moved/model.onnx")).SerializeToString())
    (output,) = runner.run(None, {runner.get_inputs()[0].name: X.numpy()})
    np.testing.assert_allclose(output, model(X).detach(), atol=1e-6)


def test_a_dump_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ik.ConfigError, match=r"dump_dir .*file cannot be written"):
        train(dump_dir=tmp_path / "file")
