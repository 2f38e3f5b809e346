import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support.cli import MODEL, read_log, rows, run_cli, write_job

from ipu_kit.job import load_job
from ipu_kit.job.workload import Workload

CODE = f"""{MODEL}
def smoothed():
    return lambda output, target: torch.nn.functional.cross_entropy(output, target) + output.square().mean()

def dataset():
    x = torch.randn(30, 6)
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))

class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = build()

    def forward(self, x, y=None):
        logits = self.layers(x)
        return {{"logits": logits, "loss": torch.nn.functional.cross_entropy(logits, y)}}
"""


@pytest.mark.parametrize(
    "sections",
    [
        {
            "eval_strategy": {"micro_batch_size": 7},
            "strategy": {"scopes": {"3": {"ipu": 1}}, "cache_path": "c"},
        },
        {
            "loss": {"factory": "model.py:smoothed"},
            "data": {"factory": "model.py:dataset", "eval": "eval.npz"},
        },
        {"model": {"factory": "model.py:Named"}, "loss": None},
    ],
)
def test_a_moved_bundle_trains_like_its_job_without_the_code(tmp_path, sections):
    job = write_job(tmp_path / "source", CODE, **sections)
    expected = run_cli("train", job, "--json").json
    losses = read_log(job.parent / "run" / "metrics.jsonl")
    model = Workload(load_job(job)).model
    assert run_cli("export", job, "-o", tmp_path / "out").code == 0
    shutil.rmtree(job.parent)
    bundled = (tmp_path / "out").rename(tmp_path / "moved") / "job.yaml"
    assert str(tmp_path) not in bundled.read_text()

    result = run_cli("train", bundled, "--json").json
    assert result["eval"] == pytest.approx(expected["eval"])
    assert read_log(bundled.parent / "runs" / "job" / "metrics.jsonl") == losses

    model.load_state_dict(safetensors.torch.load_file(f"{result['checkpoint']}/weights.safetensors"))
    x = rows(5)["x"]
    np.save(tmp_path / "x.npy", x)
    (scores,) = np.load(run_cli("infer", bundled, "-i", tmp_path / "x.npy", "--json").json["output"]).values()
    np.testing.assert_allclose(scores, getattr(model, "layers", model)(torch.tensor(x)).detach(), atol=1e-5)


def test_export_takes_trained_weights_and_replaces_nothing_unasked(tmp_path):
    job = write_job(tmp_path)
    trained = run_cli("train", job, "--json").json
    assert "no bundle" in run_cli("export", job, "-o", tmp_path, "--overwrite").err
    words = ["export", job, "-o", tmp_path / "out"]
    assert (run_cli(*words).code, run_cli(*words).code) == (0, 2)
    assert run_cli(*words, "optimizer=null", "--overwrite", "--checkpoint", tmp_path / "run").code == 0
    assert run_cli("infer", tmp_path / "out" / "job.yaml", "--json").json["eval"] == trained["eval"]
