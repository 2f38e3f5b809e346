"""Two processes with one replica each against one process with two."""

import multiprocessing
import sys

import numpy as np
import pytest
import torch.distributed as dist
from support.popart_models import (
    assert_same,
    batches,
    initial_weights,
    read,
    run,
    training_session,
    two_layers,
)

import ipu_kit.emulator as popart

OPTIONS = {"accumulation": 2, "accumulationAndReplicationReductionType": popart.ReductionType.Mean}
SPREAD = {"enableDistributedReplicatedGraphs": True, "globalReplicationFactor": 2}


def train(session, data):
    session.setRandomSeed(3)
    for step in data:
        run(session, np.ascontiguousarray(step))
    return read(session)


def one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = two_layers(dropout=0.3, weights={name: value + rank for name, value in initial_weights().items()})
    session = training_session(popart.ConstSGD(0.01), model, globalReplicaOffset=rank, **SPREAD, **OPTIONS)
    session.broadcastWeights()
    session.weightsFromHost()
    np.savez(folder / f"{rank}.npz", **train(session, batches(3, 2, 2)[:, :, rank]))
    dist.barrier()  # not destroy_process_group, in which torch 2.0 can deadlock


def test_processes_train_as_replicas_do(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [
        multiprocessing.get_context("fork").Process(target=one_rank, args=(rank, tmp_path))
        for rank in range(2)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
        process.kill()
    together = training_session(popart.ConstSGD(0.01), two_layers(dropout=0.3), replicas=2, **OPTIONS)
    expected = train(together, batches(3, 2, 2))
    for rank in range(2):
        assert_same(dict(np.load(tmp_path / f"{rank}.npz")), expected)


def test_the_other_processes_must_exist():
    with pytest.raises(popart.popart_runtime_error, match="2 processes"):
        training_session(popart.ConstSGD(0.01), **SPREAD)
