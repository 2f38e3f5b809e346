"""What `ipu-kit bench` measures: full steps, one after the other, with the compile and a first run left out."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ipu_kit.errors import ConfigError
from ipu_kit.host.devices import Device
from ipu_kit.job.deployment import Deployment
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Build

if TYPE_CHECKING:
    from ipu_kit.generation import Generator
    from ipu_kit.session.session import Session

_Result = TypeVar("_Result")
_LEAST_RUNS, _USUAL_TOKENS = 3, 32
_STAND_INS = {"emulator": "the emulator's", "ipu_model": "the IPU Model's"}


def bench(
    job: Job,
    *,
    seconds: float = 5,
    train: bool = False,
    checkpoint: Path | None = None,
    forward: bool = False,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
) -> dict[str, Any]:
    """Returns what `ipu-kit bench --json` prints."""
    deployment = Deployment(job, checkpoint, forward=forward or train)
    if deployment.generates:
        with deployment.open_generator() as generator:
            figures = _generation(generator, seconds, prompt_tokens, new_tokens)
        return {**_origin(generator.device), "mode": "generation", **figures}
    if prompt_tokens or new_tokens:
        raise ConfigError("--prompt-tokens and --new-tokens are for a model that generates. Leave them out.")
    build = deployment.workload.training() if train else deployment.inference()
    with deployment.open_session(build) as session:
        figures = _steps(session, build, seconds)
    return {**_origin(session.device), "mode": "training" if train else "inference", **figures}


def _origin(device: Device) -> dict[str, Any]:
    owner = _STAND_INS.get(device.kind)
    note = (
        owner
        and f"These figures are {owner}, on this host's CPU. They say nothing about the speed of an IPU."
    )
    return {"device": device.kind, "emulated": owner is not None, "note": note}


def _repeat(run: Callable[[], _Result], seconds: float) -> tuple[list[_Result], list[float]]:
    run()
    results: list[_Result] = []
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _LEAST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        results.append(run())
        times.append(time.perf_counter() - start)
    return results, times


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{share}": round(1000 * float(np.percentile(seconds, share)), 4) for share in (50, 90, 99)}


def _steps(session: Session, build: Build, seconds: float) -> dict[str, Any]:
    """On the example's rows, which pass the model's value guards as random ones might not."""
    example, rows = build.arguments["inputs"], session.samples_per_step
    if example is None:
        arrays = session.signature.random_inputs(rows, 0, with_labels=True)
    else:
        named = example if isinstance(example, Mapping) else dict(zip(session.input_names, example))
        arrays = {name: array[np.arange(rows) % len(array)] for name, array in named.items()}

    def step() -> None:
        session.run(**arrays)

    _, times = _repeat(step, seconds)
    speed = rows * len(times) / sum(times)
    return {"rows": rows, "runs": len(times), "samples_per_second": speed, "latency_ms": _percentiles(times)}


def _generation(generator: Generator, seconds: float, prompt: int | None, new: int | None) -> dict[str, Any]:
    """Every row gets a random prompt, and goes on greedily past any end token."""
    half, random = max(generator.max_length // 2, 1), np.random.default_rng(0)
    prompt = prompt or min(_USUAL_TOKENS, generator.max_source_length or half)
    new = new or min(
        _USUAL_TOKENS, max(half if generator.is_encoder_decoder else generator.max_length - prompt, 2)
    )
    features = {
        name: random.random(type_.shape).astype(type_.dtype) for name, type_ in generator.features.items()
    }
    main = features.pop(next(iter(features)))[0] if features else None
    settings = {
        "max_new_tokens": new,
        "eos_token_id": [],
        "stop_strings": [],
        "do_sample": False,
        "num_beams": 1,
    }
    settings.update({name: np.ones_like(array) for name, array in features.items()})

    def batch() -> np.ndarray:
        """The time of each row's every token."""
        start = time.perf_counter()
        prompts = random.integers(
            min(generator.vocab_size, 100), size=(generator.batch_size, prompt)
        ).tolist()
        times: dict[Any, list[float]] = {
            generator.submit(ids if main is None else main, **settings, pad_token_id=None): []
            for ids in prompts
        }
        while not generator.idle:
            for request in generator.step():
                if request.error:
                    raise request.error
                times[request].append(time.perf_counter() - start)
        return np.array(list(times.values()))

    batches, times = _repeat(batch, seconds)
    arrivals = np.concatenate(batches)
    return {
        "rows": generator.batch_size,
        "runs": len(times),
        "prompt_tokens": prompt if main is None else 0,
        "new_tokens": new,
        "tokens_per_second": arrivals.size / sum(times),
        "first_token_ms": _percentiles(arrivals[:, 0].tolist()),
        "next_token_ms": _percentiles(np.diff(arrivals).ravel().tolist()),
    }
