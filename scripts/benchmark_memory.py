"""Peak memory of jobs with large data, and of inference with a large model. It needs Linux.

python scripts/benchmark_memory.py [--data-gb 4] [--model-gb 2.2]

Each case is a new process, and the figure is its peak resident size: imports and mapped files count.
The files go to TMPDIR, which needs three times the data's size.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

WIDTH = 4096
JOB = f"""
model: {{factory: "torch.nn:LayerNorm", args: {{normalized_shape: {WIDTH}}}}}
data: {{train: rows.npz}}
loss: cross_entropy
optimizer: sgd
strategy: {{micro_batch_size: 256, device: emulator}}
"""
MODEL = f"""
import sys, torch, ipu_kit as ik
from ipu_kit.capture.bundle import Bundle
from ipu_kit.prepare.export import export_bundle

case, layers = sys.argv[1], int(sys.argv[2])
x, strategy = torch.ones(8, {WIDTH}), ik.IpuStrategy(device="emulator", enable_fp16="fp16" in case)
if "bundle" in case:
    model = Bundle("model")
else:
    model = torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}) for _ in range(layers)))
strategy.scopes = {{str(layer): {{"ipu": layer * 4 // layers}} for layer in range(layers)}}
if case == "export":
    export_bundle(strategy, model, (x,), "model")
else:
    with strategy.build(model, (x,)) as session:
        session.run(x)
        session.load("saved") if "load" in case else session.save("saved")
"""


def peak(folder, *words):
    process = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words[-3:]} failed")
    return usage.ru_maxrss * 1024


def write_rows(path, blocks):
    block = np.random.RandomState(0).rand(1024, WIDTH).astype("f4")
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w", force_zip64=True) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (1024 * blocks, WIDTH)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(blocks):
                file.write(block.data)
        with archive.open("y.npy", "w") as file:
            np.save(file, np.arange(1024 * blocks) % WIDTH)


def large_data(folder, gigabytes):
    write_rows(folder / "rows.npz", round(gigabytes * 1e9 / (1024 * WIDTH * 4)))
    (folder / "job.yaml").write_text(JOB)
    size = (folder / "rows.npz").stat().st_size
    for command in (["train"], ["infer", "-o", "out.npz"], ["export", "-o", "bundle"]):
        used = peak(folder, "-m", "ipu_kit", command[0], "job.yaml", *command[1:])
        print(f"{command[0]}: {used / 1e9:.2f} GB for {size / 1e9:.2f} GB of rows", flush=True)
        if command[0] == "infer":
            (folder / "out.npz").unlink()


def large_model(folder, gigabytes):
    layers = round(gigabytes * 1e9 / (WIDTH * WIDTH * 4))
    size = layers * WIDTH * (WIDTH + 1) * 4
    for case in (
        "build, run, save",
        "the same in fp16",
        "build, run, load",
        "export",
        "bundle: build, run, save",
    ):
        used = peak(folder, "-c", MODEL, case, str(layers))
        print(f"{case}: {used / size:.2f} x {size / 1e9:.2f} GB of weights", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-gb", type=float, default=4, help="0 skips the data")
    parser.add_argument("--model-gb", type=float, default=2.2, help="0 skips the model")
    options = parser.parse_args()
    for measure, gigabytes in ((large_data, options.data_gb), (large_model, options.model_gb)):
        if gigabytes:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch), gigabytes)
