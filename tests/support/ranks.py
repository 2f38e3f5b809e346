"""Runs a function in several forked processes that believe torchrun started them."""

import multiprocessing
import os
import pickle
import sys

import torch.distributed as dist


def on_ranks(count, folder, function, timeout=120):
    """What `function(rank)` returns or raises on each rank; None for a rank that died. A hang fails."""

    def main(rank):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=loopback
        )
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=count)
        try:
            outcome = function(rank)
        except Exception as error:
            outcome = error
        files[rank].write_bytes(pickle.dumps(outcome))

    folder.mkdir(parents=True)
    files = [folder / f"{rank}.pickle" for rank in range(count)]
    processes = [
        multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(count)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout)
            assert not process.is_alive(), "a rank hangs"
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
