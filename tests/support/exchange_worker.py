"""Checks the exchange and the mixture on real processes: `python -m support.exchange_worker RANKS DIR`."""

import copy
import datetime
import os
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.experts import make_experts, per_token_loop

import ipu_kit as ik
from ipu_kit.parallel import MixtureOfExperts, global_gather, global_scatter


def labelled_rows(counts, source, target, expert):
    rows = [[source, target, expert, index] for index in range(counts[source, target, expert])]
    return torch.tensor(rows).reshape(-1, 4)


def check_order_and_gradients(rank, ranks, group=None):
    rng = np.random.default_rng(0)
    for experts, dtype in [(1, torch.float64), (2, torch.float32), (3, torch.float16), (2, torch.int64)]:
        counts = rng.integers(0, 4, (ranks, ranks, experts))
        if experts == 3:
            counts[0], counts[:, 1] = 0, 0  # one rank sends nothing, another receives nothing
        local, remote = torch.tensor(counts[rank].ravel()), torch.tensor(counts[:, rank].ravel())
        sent = torch.cat([labelled_rows(counts, rank, d, e) for d in range(ranks) for e in range(experts)])
        received = torch.cat(
            [labelled_rows(counts, s, rank, e) for e in range(experts) for s in range(ranks)]
        )
        for op, before, after in [(global_scatter, sent, received), (global_gather, received, sent)]:
            x = before.to(dtype, copy=True).requires_grad_(dtype.is_floating_point)
            y = op(x, local, remote, group)
            assert y.dtype == dtype and torch.equal(y, after.to(dtype))
            if x.requires_grad:
                y.backward(after.to(dtype) * 2 + 1)
                assert torch.equal(x.grad, before.to(dtype) * 2 + 1)


def check_paddles_example(rank):
    x, counts = torch.arange(1.0, 11).reshape(5, 2), [[2, 1, 1, 1], [1, 1, 2, 1]][rank]
    assert global_scatter(x, counts, counts)[:, 0].tolist() == [[1, 3, 1, 5, 3], [7, 5, 7, 9, 9]][rank]
    assert global_gather(x, counts, counts)[:, 0].tolist() == [[1, 3, 7, 1, 7], [5, 9, 3, 5, 9]][rank]


def check_all_ranks_raise_when_one_is_wrong(rank, ranks):
    x, ones = torch.ones(ranks, 2), [1] * ranks
    faults = {
        "on rank 1: local_count adds up": lambda: global_scatter(x[1:], ones, ones),
        "on rank 1: global_count must be": lambda: global_scatter(x, ones, [-1] * ranks),
        "on rank 1: local_count needs one entry": lambda: global_scatter(x, [ranks], ones),
        "whose global_count expects 2": lambda: global_scatter(x, ones, [2] * ranks),
        "agree on the operator": lambda: global_gather(x, ones, ones),
        "agree on the length": lambda: global_scatter(x, [1, 0] * ranks, [1, 0] * ranks),
        "agree on the number of features": lambda: global_scatter(x[:, :1], ones, ones),
        "agree on the dtype": lambda: global_scatter(x.double(), ones, ones),
        "agree on whether x needs a gradient": lambda: global_scatter(x.clone().requires_grad_(), ones, ones),
    }
    for message, fault in faults.items():
        with pytest.raises(ik.ConfigError, match=message):
            fault() if rank == 1 else global_scatter(x, ones, ones)


def check_subgroup(rank):
    group = dist.new_group([1, 3])
    if rank % 2:
        check_order_and_gradients(rank // 2, 2, group)
    else:
        assert global_scatter(torch.ones(2, 2), [1, 1], [1, 1], group) is None


def check_mixture(rank, ranks):
    for top_k, capacity in [(1, None), (2, None), (2, 1)]:
        torch.manual_seed(0)
        experts, inputs = make_experts(2 * ranks), [torch.randn(3 + 2 * n, 6) for n in range(ranks)]
        own = copy.deepcopy(experts[2 * rank : 2 * rank + 2])
        options = {"top_k": top_k, "capacity": capacity, "capacity_factor": None}
        layer = MixtureOfExperts(6, own, group=dist.group.WORLD, **options)
        x = inputs[rank].clone().requires_grad_()
        result = layer(x)
        result.output.square().sum().backward()

        gate = copy.deepcopy(layer.gate)
        expected = [
            per_token_loop(gate, experts, given.requires_grad_(), top_k, capacity) for given in inputs
        ]
        sum(output.square().sum() for output, _, _ in expected).backward()
        torch.testing.assert_close(result[:2], expected[rank][:2])
        assert result.dropped == expected[rank][2]
        torch.testing.assert_close(x.grad, inputs[rank].grad)
        for ours, theirs in zip(
            layer.experts.parameters(), torch.nn.ModuleList(experts)[2 * rank :].parameters()
        ):
            torch.testing.assert_close(
                ours.grad, torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
            )
    uneven = MixtureOfExperts(6, make_experts(1 + (rank == 1)), group=dist.group.WORLD)
    with pytest.raises(ik.ConfigError, match="same number of experts"):
        uneven(x)


def run(rank, ranks, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)
    check_order_and_gradients(rank, ranks)
    check_all_ranks_raise_when_one_is_wrong(rank, ranks)
    check_paddles_example(rank) if ranks == 2 else check_subgroup(rank)
    check_mixture(rank, ranks)
    # The group ends with the process: torch 2.0 can deadlock on the GIL in destroy_process_group.
    dist.barrier()
    os.write(sys.stdout.fileno(), f"rank {rank} passed\n".encode())


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Forked from this fresh process, so that torch is imported once.
    world = int(sys.argv[1])
    torch.multiprocessing.start_processes(run, (world, sys.argv[2]), world, start_method="fork")
