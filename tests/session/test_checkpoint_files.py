import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import ipu_kit as ik
from ipu_kit.files import replacing_files
from ipu_kit.session.checkpoint import FILES, Checkpoint, read_checkpoint, verify_checkpoint, write_checkpoint


def numbered(step, size=3):
    state = {"a/w": {"exp_avg": np.full(size, step, np.float32), "step": np.array(step, np.float32)}, "b": {}}
    return Checkpoint({"a/w": torch.full((size,), float(step))}, state, {"step": step})


def step_in(folder):
    """The step of the checkpoint there, all of whose files must be from that step."""
    checkpoint = read_checkpoint(folder)
    step = checkpoint.meta["step"]
    assert checkpoint.weights["a/w"][0].item() == checkpoint.optimizer_state["a/w"]["step"] == step
    return step


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Conv2d(2, 2, 2))
    model[1].weight = model[0].weight
    model[3].to(torch.bfloat16, memory_format=torch.channels_last)
    return model


def test_round_trip(tmp_path):
    folder, written = tmp_path / "runs" / "ä b", numbered(7)
    written.meta["extra"] = {"best": float("inf"), "name": "ü"}
    write_checkpoint(str(folder), written)
    read = read_checkpoint(folder)
    np.testing.assert_equal(read.optimizer_state, written.optimizer_state)
    assert read.optimizer_state["a/w"]["step"].shape == ()
    assert read.meta == verify_checkpoint(folder) == written.meta
    assert sorted(os.listdir(folder)) == sorted(FILES)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert json.loads((folder / "meta.json").read_text())["format_version"] == 1


def test_equal_checkpoints_are_equal_bytes(tmp_path):
    contents = set()
    for _ in range(12):
        write_checkpoint(tmp_path, numbered(1))
        contents.add(tuple((tmp_path / name).read_bytes() for name in FILES))
    assert len(contents) == 1


def test_the_weights_load_into_the_plain_model(tmp_path):
    source, target = tied_model(), tied_model()
    write_checkpoint(tmp_path, Checkpoint(source.state_dict()))
    target.load_state_dict(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)
    assert read_checkpoint(tmp_path).optimizer_state is None


def test_verifying_does_not_load_torch(tmp_path):
    write_checkpoint(tmp_path, numbered(1))
    code = (
        "import sys; from ipu_kit.session.checkpoint import verify_checkpoint;"
        "print(verify_checkpoint(sys.argv[1])['step'], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, str(tmp_path)], text=True) == "1 False\n"


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "garbage": lambda path: path.write_bytes(b"\xff[" * 50),
    "altered": lambda path: path.write_bytes(
        path.read_bytes().replace(b"step", b"stop").replace(b"a/w", b"a/v")
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_damage_is_named_and_the_checkpoint_can_be_written_again(tmp_path, name, damage):
    write_checkpoint(tmp_path, numbered(1))
    DAMAGES[damage](tmp_path / name)
    for reader in (verify_checkpoint, read_checkpoint):
        with pytest.raises(ik.CheckpointError, match=name):
            reader(tmp_path)
    write_checkpoint(tmp_path, numbered(2))
    assert step_in(tmp_path) == 2


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "meta.json").write_text('{"format_version": 3}')
    with pytest.raises(ik.CheckpointError, match=r"format_version 3.*Upgrade ipu_kit"):
        read_checkpoint(tmp_path)


def test_paths_that_are_no_checkpoint(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path, message in [
        (tmp_path / "none", "does not exist"),
        (tmp_path / "file", "is a file"),
        (3, "3 is"),
    ]:
        with pytest.raises(ik.CheckpointError, match=message):
            read_checkpoint(path)
    for path in (tmp_path / "file", tmp_path / "file" / "below", "", None):
        with pytest.raises(ik.CheckpointError):
            write_checkpoint(path, numbered(1))
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(("meta", "message"), [({"a": {1}}, "plain JSON"), ({"format": 1}, "cannot use")])
def test_bad_meta_writes_nothing(tmp_path, meta, message):
    with pytest.raises(ik.CheckpointError, match=message):
        write_checkpoint(tmp_path / "a", Checkpoint({}, None, meta))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", FILES)
def test_a_users_file_of_the_same_name_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(ik.CheckpointError, match=f"{name} is not part of an ipu_kit checkpoint"):
        write_checkpoint(tmp_path, numbered(1))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, '{"mine": 1}')]


def test_other_files_and_a_link_to_the_folder_stay(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("real")
    for step in (1, 2):
        write_checkpoint(tmp_path / "link", numbered(step))
    assert step_in(tmp_path / "real") == 2
    assert (tmp_path / "link" / "notes.txt").read_text() == "mine"


def is_killed_writing(folder, checkpoint, call_number):
    """Write in a child that is killed just before its `call_number`th change to the file system."""
    child = os.fork()
    if child:
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])
    calls = itertools.count()

    def fatal(function):
        def call(*arguments, **keywords):
            if next(calls) == call_number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    try:
        for name in ("fsync", "rename", "replace", "chmod"):
            setattr(os, name, fatal(getattr(os, name)))
        write_checkpoint(folder, checkpoint)
    finally:
        os._exit(0)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_at_any_moment_leaves_the_old_or_the_new(tmp_path, replaces):
    folder, seen = tmp_path / "checkpoint", []
    for call_number in itertools.count():
        if replaces:
            write_checkpoint(folder, numbered(1))
        was_killed = is_killed_writing(folder, numbered(2), call_number)
        seen.append(step_in(folder) if replaces or folder.exists() else 1)
        write_checkpoint(folder, numbered(3))
        assert step_in(folder) == 3
        assert sorted(path.name for path in tmp_path.rglob("*")) == sorted(["checkpoint", *FILES])
        shutil.rmtree(folder)
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert seen.count(1) > 3 and seen.count(2) > 1


def test_leftovers_are_cleaned_by_a_write_beside_them_but_a_live_writer_is_not(tmp_path):
    with replacing_files(tmp_path / "live") as staging:
        (staging / "file").write_text("kept")
        assert is_killed_writing(tmp_path / "step-1", numbered(1), 0)
        assert len(os.listdir(tmp_path)) == 2
        write_checkpoint(tmp_path / "step-2", numbered(2))
    assert sorted(os.listdir(tmp_path)) == ["live", "step-2"]
    assert (tmp_path / "live" / "file").read_text() == "kept"


def test_a_write_that_runs_out_of_room_damages_nothing(tmp_path):
    write_checkpoint(tmp_path / "old", numbered(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        for name in ("old", "new"):
            with pytest.raises(ik.CheckpointError, match="Cannot write the checkpoint"):
                write_checkpoint(tmp_path / name, numbered(2, size=1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert step_in(tmp_path / "old") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted(["old", *FILES])


def test_a_version_2_that_we_never_write_is_not_called_damaged(tmp_path):
    (tmp_path / "meta.json").write_text('{"format_version": 2}')
    with pytest.raises(ik.CheckpointError, match="names no frozen weights") as caught:
        read_checkpoint(tmp_path)
    assert not caught.value.damaged
