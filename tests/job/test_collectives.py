"""With several processes every call on the device is a collective, and nothing may hang."""

import os
import signal
import sys
import types

import pytest
import safetensors.torch
import torch
from support.cli import MODEL, run_cli, write_job
from support.ranks import on_ranks
from support.sdk_stand_ins import STRICT, popart_from
from support.small_models import emulated, mlp, rows

import ipu_kit as ik
from ipu_kit.host import launch

# The last rank sends itself `number` as it reads its `at`th row after the first step.
CODE = f"""{MODEL}
import os

class Rows(torch.utils.data.Dataset):
    def __init__(self, rows, at=0, number=0):
        self.x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(rows))
        self.at, self.number, self.reads = at, number, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += os.path.exists(os.path.join(os.path.dirname(__file__), "run", "metrics.jsonl"))
        if self.at and self.reads == self.at and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            os.kill(os.getpid(), self.number)
        return self.x[index], self.x[index, :3].argmax()
"""


def job_with(folder, train=None, evaluation=None, steps=4):
    data = {
        "train": {"factory": "model.py:Rows", "args": {"rows": 48, **(train or {})}},
        "eval": {"factory": "model.py:Rows", "args": {"rows": 13, **(evaluation or {})}},
    }
    settings = {"steps": steps, "checkpoint_every": 2, "eval_every": 2, "output_dir": "run"}
    strategy = {"micro_batch_size": 2, "device": "emulator"}
    return write_job(folder, CODE, data=data, strategy=strategy, train=settings)


def train_on(count, job, *words, name="ranks"):
    def command(_):
        result = run_cli("train", job, "--json", *words)
        return result.code, result.json if result.out else None, result.err

    return on_ranks(count, job.parent / name, command)


@pytest.mark.parametrize(("count", "eval_rows"), [(2, 9), (3, 13), (3, 2)])
def test_a_job_saves_and_evaluates_uneven_shares_as_replicas_do(tmp_path, count, eval_rows):
    single, job = (job_with(tmp_path / name, evaluation={"rows": eval_rows}) for name in ("one", "several"))
    expected = run_cli("train", single, f"strategy.replicated_graph_count={count}", "--json").json
    outcomes = train_on(count, job)
    assert [code for code, _, _ in outcomes] == [0] * count, outcomes
    report = outcomes[0][1]
    torch.testing.assert_close(report["eval"], expected["eval"], atol=1e-5, rtol=0)
    files = [f"{each['checkpoint']}/weights.safetensors" for each in (report, expected)]
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("count", "split", "number"),
    [
        (2, "evaluation", signal.SIGTERM),
        (3, "train", signal.SIGTERM),
        (2, "train", signal.SIGKILL),
        (3, "evaluation", signal.SIGKILL),
    ],
)
def test_a_signal_to_one_rank_ends_all_with_75(tmp_path, count, split, number):
    job = job_with(tmp_path, steps=100, **{split: {"at": 7, "number": number.value}})
    *others, last = train_on(count, job)
    assert [code for code, _, _ in others] == [75] * (count - 1), others
    report = others[0][1]
    if number == signal.SIGKILL:
        assert (last, report["error"]["type"]) == (None, "MachineFault")
    else:
        assert (last[0], 0 < report["steps"] < 100) == (75, True)
        assert report["checkpoint"].endswith(f"step-{report['steps']}")


def test_an_offline_compile_under_the_launcher_serves_its_processes(tmp_path):
    job, cache = job_with(tmp_path, steps=1), f"strategy.cache_path={tmp_path / 'cache'}"
    compiled = on_ranks(
        2, tmp_path / "compile", lambda _: run_cli("compile", job, cache, "data.eval=null").code
    )
    assert compiled == [0, 0]
    assert train_on(2, job, cache, "data.eval=null")[0][1]["cache"]["hit"]


@pytest.mark.parametrize("training", [True, False])
def test_a_rank_that_uses_the_device_alone_fails(tmp_path, training):
    def main(rank):
        arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("adam") if training else None}
        session = emulated().build(mlp(), rows(2), **arguments)
        if rank == 0:
            session.state_dict() if training else session.run(*rows(2))
        launch.current_launch().all_gather(None)

    call = "weightsToHost" if training else "run"
    for error in on_ranks(2, tmp_path / "ranks", main):
        assert f"Rank 0 called {call} on the device without rank 1" in str(error)


def test_predict_takes_unequal_numbers_of_rows(tmp_path):
    def main(rank):
        x = rows(1 + 4 * rank)[0]
        return (emulated().build(mlp(), rows(2)[:1]).predict(x)["output"] - mlp()(x)).abs().max().item()

    assert on_ranks(3, tmp_path / "ranks", main) == pytest.approx([0] * 3, abs=1e-5)


def test_state_is_sharded_within_each_process(tmp_path):
    def main(_):
        strategy = emulated(replicated_tensor_sharding=True, dump_dir=tmp_path / "dump")
        arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("adam")}
        strategy.copy(replicated_graph_count=2).build(mlp(), rows(2), **arguments)
        with pytest.warns(ik.IpuKitWarning, match="replicated_tensor_sharding has no effect"):
            strategy.copy(dump_dir=None).build(mlp(), rows(2), **arguments)
        return "done"

    assert on_ranks(2, tmp_path / "ranks", main) == ["done"] * 2
    programs = [path.read_text() for path in tmp_path.glob("dump/*/program.json")]
    domain = '"optimizerStateTensorLocationSettings.location.shardingDomain.replicaGroupSize": 2'
    assert [domain in program for program in programs] == [True] * 2


@pytest.fixture
def poprun(monkeypatch):
    """This process is the second of two instances. The result lists what it asked of PopDist and MPI."""
    calls = []
    popdist = types.SimpleNamespace(
        isPopdistEnvSet=lambda: True,
        isBackendInitialized=lambda: True,
        getInstanceIndex=lambda: 1,
        getNumInstances=lambda: 2,
        getNumLocalReplicas=lambda: 1,
    )
    world = types.SimpleNamespace(allgather=lambda value: [value] * 2, Abort=calls.append)
    modules = {
        "popdist": popdist,
        "popdist.popart": types.SimpleNamespace(configureSessionOptions=lambda _: calls.append("options")),
        "mpi4py": types.SimpleNamespace(MPI=types.SimpleNamespace(COMM_WORLD=world)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)
    monkeypatch.setattr(launch, "_aborter", None)
    return calls


def test_under_poprun_an_error_ends_all_instances(poprun, tmp_path):
    assert run_cli("infer", job_with(tmp_path)).code == 2
    sys.excepthook(ik.MachineFault, ik.MachineFault("link down"), None)
    assert poprun == [2, 75]


def test_under_poprun_an_offline_compile_gets_popdists_options(poprun, tmp_path):
    with popart_from(STRICT):
        status = emulated(device="offline", cache_path=tmp_path).build(mlp(), rows(2)[:1]).cache_status
    assert (poprun, '"instance": 1' in (status.path / "entry.json").read_text()) == (["options"], True)
    assert any(name.endswith(".popef") for name in os.listdir(status.path))
