"""Saved files under damage, kills and full disks, and outputs that would replace inputs."""

import errno
import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from support import damage
from support.cli import MODEL, run_cli, write_job

from ipu_kit import files


@pytest.mark.parametrize("trial", [damage.bundle_flips, damage.checkpoint_flips])
def test_no_flipped_bit_changes_a_result_in_silence(tmp_path, trial):
    outcomes = trial(tmp_path, 40)
    assert outcomes["refused"] > 20 and not outcomes["SILENT"]


@pytest.mark.parametrize("replaces", [False, True])
def test_an_export_that_dies_at_any_rename_leaves_the_old_or_the_new(tmp_path, monkeypatch, replaces):
    job, bundle = write_job(tmp_path), tmp_path / "b"
    words = ["export", job, "-o", bundle, "--overwrite", "strategy.random_seed=1", "data.train=eval.npz"]
    run_cli("export", job, "-o", tmp_path / "old")
    snapshots = (tmp_path / f"snapshot-{number}" for number in count())

    def after_a_snapshot(rename):
        """A copy of the folder is what a kill at this moment would leave."""

        def call(*paths):
            shutil.copytree(bundle, next(snapshots))
            rename(*paths)

        return call

    shutil.copytree(tmp_path / "old", bundle) if replaces else bundle.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", after_a_snapshot(os.rename))
        patch.setattr(os, "replace", after_a_snapshot(os.replace))
        assert run_cli(*words).code == 0
    before, *after = sorted(tmp_path.glob("snapshot-*"))
    assert len(after) == 7 and all(damage.contents(left) == damage.contents(bundle) for left in after)
    if replaces:
        assert damage.contents(before) == damage.contents(tmp_path / "old") != damage.contents(bundle)
    assert run_cli(*words[:3], before, *words[4:]).code == 0
    assert sorted(os.listdir(before)) == sorted(os.listdir(bundle))


def test_a_full_disk_leaves_the_old_bundle_and_the_old_predictions(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    job, bundle = write_job(tmp_path), tmp_path / "b"
    commands = [["export", job, "-o", bundle, "--overwrite"], ["infer", job, "-o", bundle / "out.npz"]]
    assert [run_cli(*words).code for words in commands] == [0, 0]
    before = damage.contents(bundle)
    monkeypatch.setattr(files.os, "fsync", fsync)
    for words in commands:
        result = run_cli(*words, "strategy.random_seed=1")
        assert result.code == 1 and "No space left" in result.err
    assert damage.contents(bundle) == before and not any(bundle.glob(".*"))


def test_no_output_replaces_an_input(tmp_path):
    job = write_job(
        tmp_path, f"import neighbour_of_the_model\n{MODEL}", train={"steps": 1, "output_dir": "run"}
    )
    (tmp_path / "neighbour_of_the_model.py").write_text("WIDTH = 1\n")
    (tmp_path / "link").symlink_to(job)
    run_cli("train", job)
    run_cli("export", job, "-o", tmp_path / "b")
    bundled = tmp_path / "b" / "job.yaml"
    shutil.copy(tmp_path / "train.npz", tmp_path / "run" / "predictions.npz")
    names = ["link", "model.py", "neighbour_of_the_model.py", "train.npz", "run/checkpoints/step-1/meta.json"]
    commands = [
        *(["infer", job, "-o", tmp_path / name] for name in names),
        ["infer", bundled, "-o", tmp_path / "b" / "weights.safetensors"],
        ["plan", job, "--html", job],
        ["export", bundled, "-o", bundled.parent, "--overwrite"],
        ["export", job, f"data.eval={bundled.parent / 'train.npz'}", "-o", bundled.parent, "--overwrite"],
        ["train", job, f"data.train={tmp_path / 'run' / 'predictions.npz'}", "--overwrite"],
    ]
    for words in commands:
        result = run_cli(*words)
        assert result.code == 2 and "one of the job's inputs" in result.err, words
    for _ in range(2):
        assert run_cli("infer", bundled, "-o", bundled.parent / "out.npz").code == 0


@pytest.mark.parametrize("cause", ["newer", "unreadable", "unmounted"])
def test_a_checkpoint_that_is_not_damaged_stops_a_resume(tmp_path, monkeypatch, cause):
    job = write_job(tmp_path, train={"steps": 2, "checkpoint_every": 1, "output_dir": "run"})
    run_cli("train", job)
    last, stock = tmp_path / "run" / "checkpoints" / "step-2", Path.open

    def refusing(path, *args, **kwargs):
        if path == last / "weights.safetensors":
            raise OSError(errno.EIO, "Input/output error")
        return stock(path, *args, **kwargs)

    if cause == "newer":
        (last / "meta.json").write_text(json.dumps({"format_version": 99}))
    elif cause == "unreadable":
        monkeypatch.setattr(Path, "open", refusing)
    else:
        (last / "weights.safetensors").unlink()
        (last / "weights.safetensors").symlink_to(tmp_path / "other disk")
    for words in (["train", job, "--resume"], ["infer", job]):
        result = run_cli(*words)
        assert result.code == 1 and "step-2" in result.err and "damaged" not in result.err
    assert sorted(os.listdir(last.parent)) == ["step-1", "step-2"]
    assert (tmp_path / "run" / "metrics.jsonl").read_text().count("\n") == 2


def test_a_bundles_weights_are_not_called_initial_and_an_edit_is_only_noted(tmp_path):
    run_cli("export", write_job(tmp_path), "-o", tmp_path / "b")
    job = tmp_path / "b" / "job.yaml"
    result = run_cli("infer", job)
    assert "bundle's weights" in result.out and "initial" not in result.err and "warning" not in result.err
    job.write_text(job.read_text().replace("lr: 0.02", "lr: 0.03"))
    result = run_cli("infer", job)
    assert result.code == 0 and "job.yaml has changed" in result.err


def test_an_overrides_error_cites_the_command_line_and_the_files_own_its_line(tmp_path):
    job = write_job(tmp_path)
    for override in ("optimizer.lr=-1", "optimizer.lrr=1", "optimizer.name=adamz", "optimizer.betas=2,2"):
        assert [p["source"] for p in run_cli("check", job, override, "--json").json["problems"]] == [
            "command line"
        ]
    job = write_job(tmp_path, optimizer={"name": "adamw", "eps": -1})
    (problem,) = run_cli("check", job, "optimizer.lr=1", "--json").json["problems"]
    assert "job.yaml:" in problem["source"]
