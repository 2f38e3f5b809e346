"""The server's throughput beside `predict`'s, and its answers and memory under mixed traffic.

    python scripts/benchmark_serving.py [throughput] [mixed]

It starts `ipu-kit serve` on free ports of the loopback interface, and downloads all-MiniLM-L6-v2.
"""

import argparse
import http.client
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # on both sides

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import ipu_kit as ik
from ipu_kit.config.yaml import dump_yaml

MODEL, CLIENTS, LENGTH, MAX_BODY = "sentence-transformers/all-MiniLM-L6-v2", 32, 32, 1 << 20
GENERATOR = Path(__file__).parents[1] / "tests" / "data" / "generator-bundle-format-1"
WORDS = ["the", "chip", "runs", "a", "small", "model", "on", "every", "tile", "while", "hosts", "wait"]
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=3 + seed % 20)) for seed in range(64)]


class Served:
    def __init__(self, port):
        self.port, self._own = port, threading.local()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)

    def call(self, path, body=None, headers=None):
        """Each thread keeps its connection."""
        if not hasattr(self._own, "connection"):
            self._own.connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        self._own.connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = self._own.connection.getresponse()
        return response.status, response.read()

    def abandon(self, path, body, seconds):
        with closing(self.connect()) as connection:
            connection.request("POST", path, json.dumps(body).encode())
            time.sleep(seconds)

    def metric(self, name):
        with closing(self.connect()) as connection:
            connection.request("GET", "/metrics")
            return float(re.search(rf"^{name} (\S+)", connection.getresponse().read().decode(), re.M)[1])


@contextmanager
def serving(batch, **job):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.yaml")
        path.write_text(dump_yaml({**job, "strategy": {"device": "emulator", "micro_batch_size": batch}}))
        command = [sys.executable, "-m", "ipu_kit", "serve", path, "--port", "0", "--max-body-mb", "1"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                line = next(line for line in process.stderr if line.startswith(("serving ", "error")))
                threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                yield Served(int(re.search(r"127\.0\.0\.1:(\d+)", line)[1]))
            finally:
                process.terminate()


def throughput(server, model, tokenizer, batch, rounds=4, rows=8 * CLIENTS):
    """The two take turns, so that a busy host slows both."""
    texts = [TEXTS[index % len(TEXTS)] for index in range(rows)]
    inputs = dict(tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="np"))
    example = {name: array[:batch] for name, array in inputs.items()}
    session = ik.IpuStrategy(device="emulator", micro_batch_size=batch).build(model, example)
    session.predict(**example)

    def embed(text):
        assert server.call("/v1/embeddings", {"input": text, "encoding_format": "base64"})[0] == 200

    def served():
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(embed, texts))

    sides = {
        "predict": (lambda: session.predict(**inputs), time.process_time),
        "server": (served, lambda: server.metric("process_cpu_seconds_total")),
    }
    wall, cpu = Counter(), Counter()
    for _ in range(rounds):
        for name, (run, cpu_clock) in sides.items():
            used, start = cpu_clock(), time.perf_counter()
            run()
            wall[name] += time.perf_counter() - start
            cpu[name] += cpu_clock() - used
    for name in sides:
        print(
            f"{name}: {rounds * rows / wall[name]:.1f} rows a second, {rounds * rows / cpu[name]:.1f} a CPU second"
        )
    filled = server.metric("ipu_kit_batch_rows_sum") / server.metric("ipu_kit_batch_rows_count")
    ratios = [clock["predict"] / clock["server"] for clock in (wall, cpu)]
    print(
        f"server / predict: {ratios[0]:.2f} by the clock, {ratios[1]:.2f} by CPU time; {filled:.1f} rows a step"
    )


def encoder_requests(server, model, tokenizer):
    """Good requests, each of which says whether its answer is eager transformers'."""
    ids = [tokenizer(text)["input_ids"] for text in TEXTS]
    with torch.no_grad():
        states = [model(torch.tensor([row])).last_hidden_state[0].numpy() for row in ids]

    def embedding(number):
        status, body = server.call("/v1/embeddings", {"input": TEXTS[number % 64]})
        mean = states[number % 64].mean(0)
        return status == 200 and np.allclose(
            json.loads(body)["data"][0]["embedding"], mean / np.linalg.norm(mean), atol=1e-4
        )

    def binary_tensors(number):
        row, expected = np.int32(ids[number % 64]), states[number % 64]
        tensor = {"name": "input_ids", "datatype": "INT32", "shape": [1, len(row)]}
        header = json.dumps(
            {
                "inputs": [{**tensor, "parameters": {"binary_data_size": row.nbytes}}],
                "outputs": [{"name": "last_hidden_state", "parameters": {"binary_data": True}}],
            }
        ).encode()
        lengths = {"Inference-Header-Content-Length": str(len(header))}
        status, body = server.call("/v2/models/m/infer", header + row.tobytes(), lengths)
        return status == 200 and np.allclose(
            np.frombuffer(body[-expected.nbytes :], np.float32), expected.ravel(), atol=1e-3
        )

    return [embedding, binary_tensors]


def generator_requests(server):
    """Against the tokens that transformers generated for the tests' small model."""
    recorded = json.loads(GENERATOR.with_suffix(".json").read_text())
    width = len(recorded["inputs"]["input_ids"][0])

    def completion(number, stream=False):
        row, count = recorded["cases"][0]["tokens"][number % 3], 1 + number % 10
        request = {"prompt": [token for token in row[:width] if token], "max_tokens": count, "stream": stream}
        status, body = server.call("/v1/completions", request)
        parts = re.findall(rb"data: (\{.*)", body) if stream else [body]
        expected = "".join(f" w{token}" for token in row[width : width + count])
        return status == 200 and "".join(json.loads(part)["choices"][0]["text"] for part in parts) == expected

    return [completion, lambda number: completion(number, stream=True)]


def mixed(name, server, good, path, field, count):
    malformed = [
        b'{"input": ',
        b"\xff" * 99,
        b"[" * 9999,
        {field: 5},
        {field: [10**6]},
        {field: "a " * 99},
        {},
    ]

    def one(number):
        draw = random.Random(number)
        (kind,) = draw.choices(["good", "malformed", "oversized", "abandoned"], [6, 2, 1, 1])
        if kind == "good":
            return kind, draw.choice(good)(number)
        if kind == "malformed":
            return kind, server.call(path, draw.choice(malformed))[0] == 400
        if kind == "oversized":
            return kind, server.call(path, b" " * (MAX_BODY + 1))[0] == 413
        stream = {"stream": True} if field == "prompt" and number % 2 else {}
        server.abandon(path, {field: ["w5"] * 2, **stream}, draw.random() / 50)
        return kind, True

    outcomes, memory = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for fifth in np.array_split(np.arange(count), 5):
            outcomes.update(pool.map(one, fifth.tolist()))
            memory.append(f"{server.metric('process_resident_memory_bytes') / 2**20:.0f}")
    wrong = sum(total for (_, is_right), total in outcomes.items() if not is_right)
    print(
        f"{name}: {', '.join(f'{n} {kind}' for (kind, is_right), n in sorted(outcomes.items()) if is_right)}"
    )
    print(f"  {wrong} answered wrongly; MiB after each fifth: {', '.join(memory)}")
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["throughput", "mixed"])
    parser.add_argument("--batch", type=int, default=32, help="micro_batch_size for the throughput")
    parser.add_argument("--requests", type=int, default=10_000, help="of mixed traffic, over both servers")
    options, wrong = parser.parse_args(), 0
    model, tokenizer = AutoModel.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)
    encoder = {"model": {"hf": MODEL}, "data": {"max_length": LENGTH}}
    if "throughput" in options.parts:
        with serving(options.batch, **encoder) as server:
            throughput(server, model, tokenizer, options.batch)
    if "mixed" in options.parts:
        half = options.requests // 2
        with serving(8, **encoder) as server:
            good = encoder_requests(server, model, tokenizer)
            wrong += mixed("MiniLM", server, good, "/v1/embeddings", "input", half)
        with serving(8, model={"bundle": str(GENERATOR)}) as server:
            wrong += mixed("Generator", server, generator_requests(server), "/v1/completions", "prompt", half)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
