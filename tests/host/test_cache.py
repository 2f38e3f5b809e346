import errno
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.small_models import Forward, assert_same_state, eager_update, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.host.cache import CacheSlot, list_entries, prune


def train(cache, model, lr=0.1, **options):
    strategy = emulated(**{"cache_path": cache, "micro_batch_size": 2, **options})
    return strategy.build(model, rows(2), loss="cross_entropy", optimizer=ik.Optimizer("adam", lr=lr))


def executables(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("*/*.popef")}


def test_an_offline_compile_serves_training_with_new_weights_and_a_new_learning_rate(tmp_path):
    placed = {"accumulation_factor": 3, "enable_pipelining": True, "scopes": {"head": {"ipu": 1}}}
    with pytest.warns(ik.IpuKitWarning, match="emulator's compiler"):
        offline = train(tmp_path, mlp(), device="offline", **placed)
    assert (offline.device.kind, offline.cache_status.hit) == ("offline", False)
    with pytest.raises(ik.DeviceError, match="only compiled"):
        offline.run(*rows(6))
    compiled = executables(tmp_path)

    model = mlp(seed=1)
    with train(tmp_path, model, lr=0.01, **placed) as session:
        assert (session.cache_status.hit, executables(tmp_path)) == (True, compiled)
        session.run(*rows(6))
        eager_update(model, torch.optim.Adam(model.parameters(), lr=0.01), *rows(6))
        assert_same_state(session.state_dict(), model.state_dict())


def test_a_changed_constant_is_a_miss_and_never_stale(tmp_path):
    x = torch.ones(2, 3)
    for factor, hit in ((2.0, False), (3.0, False), (2.0, True)):
        with emulated(cache_path=tmp_path).build(
            Forward(lambda m, x, factor=factor: x * factor), (x,)
        ) as session:
            assert (session.run(x)["output"][0, 0], session.cache_status.hit) == (factor, hit)
            assert ("values of constants" in session.cache_status.reason) == (factor == 3.0)


def test_a_new_seed_is_a_hit_and_never_stale(tmp_path):
    def loss(cache, seed):
        torch.manual_seed(0)
        with train(cache, nn.Sequential(nn.Dropout(), nn.Linear(6, 3)), random_seed=seed) as session:
            return session.run(*rows(2))["loss"].item()

    assert loss(tmp_path, 1) != loss(tmp_path, 2) == loss(None, 2)
    assert len(list_entries(tmp_path)) == 1


def test_a_miss_says_what_changed_since_the_nearest_entry(tmp_path):
    assert train(tmp_path, mlp()).cache_status.reason == "the cache is empty"
    train(tmp_path, mlp(width=4), micro_batch_size=1, enable_fp16=True)
    reason = train(tmp_path, mlp(), batches_per_step=5).cache_status.reason
    assert reason == "changed since the nearest entry: batches per step (1 -> 5)"


@pytest.mark.parametrize("pattern", ["*.popef", "entry.json"])
def test_a_damaged_entry_is_a_miss(tmp_path, pattern):
    (file,) = train(tmp_path, mlp()).cache_status.path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-5])
    assert "damaged" in train(tmp_path, mlp()).cache_status.reason
    assert train(tmp_path, mlp()).cache_status.hit


def test_of_two_jobs_with_one_key_only_one_compiles(tmp_path):
    def job(_):
        slot = CacheSlot(tmp_path, {"model": 1}, "")
        with slot.claimed(lambda: None) as status:
            (slot.path / "1.popef").write_text("executable")
            slot.commit()
        return status.hit

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(job, range(4))) == [False, True, True, True]


def test_pruning_keeps_the_recently_used_and_what_is_not_ours(tmp_path):
    old, new = (train(tmp_path, mlp(), batches_per_step=count).cache_status.path for count in (1, 2))
    (tmp_path / "notes").mkdir()
    assert prune(tmp_path, older_than_days=1) == []
    assert [entry.path for entry in prune(tmp_path, max_bytes=list_entries(tmp_path)[0].nbytes)] == [old]
    assert [entry.path for entry in prune(tmp_path, older_than_days=0)] == [new]
    assert (tmp_path / "notes").is_dir()


def test_a_cache_that_cannot_be_written_is_a_config_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ik.ConfigError, match="cache_path"):
        train(tmp_path / "file", mlp())


def test_a_read_only_cache_gives_hits(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    train(tmp_path, mlp()).close()
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)  # File modes would not bind root.
    with train(tmp_path, mlp()) as session:
        assert session.cache_status.hit
    with pytest.raises(ik.ConfigError, match=r"cannot be written.*no executable.*input x"):
        train(tmp_path, mlp(), micro_batch_size=4)
