"""Flips bits in saved files, and kills exports. `python tests/support/damage.py 1000 20` runs a full trial."""

import multiprocessing
import random
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from support.cli import run_cli, write_job

import ipu_kit as ik
from ipu_kit.job import load_job
from ipu_kit.job.workload import Workload


def flip_bits(folder, use, count, generator):
    """How often one flipped bit in a random file made `use()` be refused, warn, or give the same or another result."""
    expected, outcomes = use(), Counter()
    files = sorted(path for path in folder.iterdir() if path.is_file())
    for _ in range(count):
        path = generator.choice(files)
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[generator.randrange(len(whole))] ^= 1 << generator.randrange(8)
        path.write_bytes(flipped)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ik.IpuKitWarning)
            try:
                same = use() == expected
                warned = any("has changed" in str(warning.message) for warning in caught)
                outcomes["same" if same else "warned" if warned else "SILENT"] += 1
            except ik.IpuKitError:
                outcomes["refused"] += 1
        path.write_bytes(whole)
    return outcomes


def step(session, build):
    results = build.binding.call(session.run, build.split.example(session.samples_per_step))
    return [array.tobytes() for array in results.values()]


def use_bundle(folder):
    """Two steps with each graph, and all rows."""
    job, results = load_job(folder / "job.yaml"), []
    for build in Workload(job).builds().values():
        with build.open() as session:
            results += [step(session, build), step(session, build)]
        results.append([array.tobytes() for array in build.split.example(build.split.rows).values()])
    return job, results


def bundle_flips(folder, count):
    assert run_cli("export", write_job(folder), "-o", folder / "b").code == 0
    return flip_bits(folder / "b", lambda: use_bundle(folder / "b"), count, random.Random(0))


def checkpoint_flips(folder, count):
    job = write_job(folder, train={"steps": 2, "output_dir": "run"})
    checkpoint, build = (
        Path(run_cli("train", job, "--json").json["checkpoint"]),
        Workload(load_job(job)).training(),
    )
    with build.open() as session:

        def use():
            return session.load(checkpoint), session.step, step(session, build), step(session, build)

        return flip_bits(checkpoint, use, count, random.Random(0))


def contents(bundle):
    load_job(bundle / "job.yaml")
    return {path.name: path.read_bytes() for path in bundle.iterdir() if path.is_file()}


def export_kills(folder, count):
    """What each SIGKILL, at a random moment of writing over an old bundle, left. It ends with an export that works."""
    code = "import torch\nbuild = lambda: torch.nn.Sequential(torch.nn.Linear(6, 10**5), torch.nn.Linear(10**5, 3))"
    job, bundle, generator = write_job(folder, code), folder / "b", random.Random(0)
    words = ["export", job, "-o", bundle, "strategy.random_seed=1", "data.train=eval.npz", "--overwrite"]
    assert run_cli("export", job, "-o", folder / "old").code == 0
    outcomes, duration = Counter(), None
    while outcomes["old"] + outcomes["new"] + outcomes["MIXED"] < count:
        shutil.rmtree(bundle, ignore_errors=True)
        shutil.copytree(folder / "old", bundle)
        process = multiprocessing.get_context("fork").Process(target=run_cli, args=words)
        process.start()
        while process.is_alive() and not any(bundle.glob(".ipu-kit-*")):
            time.sleep(0.001)
        start = time.monotonic()
        process.join(duration and generator.uniform(0, duration))
        process.kill()
        process.join()
        if duration is None:  # The first export is timed, and left to finish.
            duration = time.monotonic() - start
            known = {"old": contents(folder / "old"), "new": contents(bundle)}
            assert known["old"] != known["new"]
            continue
        found = contents(bundle)
        left = next((name for name, files in known.items() if files == found), "MIXED")
        outcomes[left if process.exitcode else "finished first"] += 1
        assert run_cli(*words).code == 0
        assert contents(bundle) == known["new"] and not any(bundle.glob(".*"))
    return outcomes


if __name__ == "__main__":
    torch.set_num_threads(1)  # A forked child cannot use its parent's threads.
    flips, kills = map(int, sys.argv[1:])
    failed = False
    for trial, count in ((bundle_flips, flips), (checkpoint_flips, flips), (export_kills, kills)):
        with tempfile.TemporaryDirectory() as scratch:
            outcomes = trial(Path(scratch), count)
        print(trial.__name__, dict(outcomes), flush=True)
        failed |= bool(outcomes["SILENT"] or outcomes["MIXED"])
    sys.exit(failed)
