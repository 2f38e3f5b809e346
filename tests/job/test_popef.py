"""`export --format popef`, on the stand-in for the SDK. The dump shows what its compiler was given."""

import json

import numpy as np
import onnx
import pytest
from support.cli import rows, run_cli, write_job
from support.sdk_stand_ins import SCRIPTED, STRICT, popart_from

from ipu_kit import emulator
from ipu_kit.session.checkpoint import read_checkpoint


def export(job, folder, *words):
    return run_cli("export", job, "--format", "popef", "-o", folder, "--json", *words)


def test_without_the_sdk_nothing_is_written(tmp_path):
    outcome = export(write_job(tmp_path), tmp_path / "m")
    assert outcome.code == 1 and "Only the Poplar SDK can write a PopEF file" in outcome.err
    assert not (tmp_path / "m").exists()


def test_the_trained_weights_are_compiled_without_the_loss_beside_a_triton_configuration(tmp_path):
    job, folder = write_job(tmp_path), tmp_path / "models" / "m"
    options = ["strategy.enable_fp16=true", f"strategy.cache_path={tmp_path / 'cache'}"]
    assert run_cli("train", job).code == 0
    with popart_from(STRICT):
        result = export(job, folder, *options, f"strategy.dump_dir={tmp_path / 'dump'}").json
        assert "--overwrite" in export(job, folder).err
        assert "is no export" in export(job, tmp_path, "--overwrite").err
    assert (folder / "1" / "executable.popef").stat().st_size and not (tmp_path / "cache").exists()
    assert (folder / "config.pbtxt").read_text().splitlines()[:5] == [
        'name: "m"',
        'backend: "poplar"',
        "max_batch_size: 8",
        'input { name: "input" data_type: TYPE_FP16 dims: [6] }',
        'output { name: "output" data_type: TYPE_FP16 dims: [3] }',
    ]

    (dump,) = (tmp_path / "dump").iterdir()
    streams = {
        name: tensor for tensor, name in json.loads((folder / "1" / "name_map.json").read_text()).items()
    }
    assert json.loads((dump / "program.json").read_text())["anchors"] == [streams["output"]]
    session = emulator.InferenceSession(
        onnx.load(dump / "model.onnx").SerializeToString(),
        emulator.DataFlow(1, [streams["output"]]),
        emulator.DeviceManager().createCpuDevice(),
    )
    session.prepareDevice()
    x, anchors = rows(4)["x"], session.initAnchorArrays()
    session.run(emulator.PyStepIO({streams["input"]: x.astype(np.float16)}, anchors))
    w = {name: value.numpy() for name, value in read_checkpoint(result["checkpoint"]).weights.items()}
    expected = np.tanh(x @ w["0.weight"].T + w["0.bias"]) @ w["3.weight"].T + w["3.bias"]
    np.testing.assert_allclose(anchors[streams["output"]], expected, atol=1e-2)

    with popart_from(STRICT):
        assert export(job, folder, "--overwrite", "strategy.micro_batch_size=1").json["max_batch_size"] == 2
    assert "max_batch_size: 2" in (folder / "config.pbtxt").read_text()
    assert sorted(path.name for path in folder.rglob("*")) == [
        "1",
        "config.pbtxt",
        "executable.popef",
        "name_map.json",
    ]


def test_a_failed_compile_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTED_COMPILE", "oom")
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))
    with popart_from(SCRIPTED):
        outcome = export(write_job(tmp_path), tmp_path / "m")
    assert outcome.code == 1 and "does not fit" in outcome.err and not (tmp_path / "m").exists()


GUARDED = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().max() < 100 else x / 100)

def build():
    return Model(6, 3)
"""


@pytest.mark.parametrize(
    ("option", "words"),
    [("strategy.value_guards=true", "value guards"), ("strategy.runtime=poptorch", "runtime=popart")],
)
def test_what_triton_could_not_run_rightly_is_refused(tmp_path, option, words):
    with popart_from(STRICT):
        outcome = export(write_job(tmp_path, GUARDED), tmp_path / "m", option)
    assert outcome.code and words in outcome.err
