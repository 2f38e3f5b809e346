"""Runs torch's own OpInfo and ModuleInfo samples through `build`, on the emulator, and prints a table.

Each fp32 entry gives a few samples. A session is built on other values, and then compared with eager PyTorch on
the sample: the outputs of an inference session, and the gradients of a training one. An entry takes the worst
outcome of its samples. Exits with 1 on a wrong answer or a crash.

equal    within 1e-4 + 1e-4 of the element + 1e-5 of the largest element; gradients wherever torch's are finite,
         of which those in fp64 may stand in
random   the result is drawn or uninitialised, so only its shape and dtype are compared
refused  `build` raised a ModelError that names what it cannot capture
crashed  any other error, or the end of the process

    python scripts/torch_samples.py [-v] [--samples N] [--results FILE [--again]] [NAME_PATTERN]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ipu_kit as ik

OUTCOMES = ("equal", "random", "refused", "wrong", "crashed")  # from the best to the worst
LARGEST_SAMPLE = 5000  # elements in all its tensors
# A refusal that quotes a Python exception is a crash that was caught.
INTERNAL_ERROR = re.compile(r"fails on the example|are not valid \(|does not exist in a tensor")


@dataclass
class Sample:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors(self.arguments)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Model(nn.Module):
    """Takes the sample's tensors as inputs. To train, it adds a weight of zeros to each differentiable one."""

    def __init__(self, sample: Sample, trains: bool) -> None:
        super().__init__()
        self.function, self.trains = sample.function, trains
        leaves, self.structure = tree_flatten(sample.arguments)
        self.fixed = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        self.places = [index for index in range(len(leaves)) if index not in self.fixed]
        learned = [index for index in self.places if trains and leaves[index].requires_grad]
        self.offsets = nn.ParameterDict({str(index): torch.zeros(leaves[index].shape) for index in learned})
        self.train(trains)

    def forward(self, *inputs: Tensor) -> Any:
        leaves = {**self.fixed, **{index: x.clone() for index, x in zip(self.places, inputs)}}
        leaves.update({int(index): leaves[int(index)] + offset for index, offset in self.offsets.items()})
        args, kwargs = tree_unflatten([leaves[index] for index in sorted(leaves)], self.structure)
        results = _tensors(self.function(*args, **kwargs))
        if not self.trains:
            return results
        terms = [(x * _weighting(x)).sum() for x in results if x.requires_grad and x.numel()]
        return {"loss": sum(terms, torch.zeros(()))}


def _weighting(x: Tensor) -> Tensor:
    """Gives the elements different gradients, which a cast to a narrower float leaves as they are."""
    return (torch.arange(1.0, x.numel() + 1).sin() * 64).round().reshape(x.shape) / 64


def operator_samples(info: Any) -> list[Sample]:
    found = info.sample_inputs_func(info, "cpu", torch.float32, info.supports_autograd)
    return [Sample(info.op, ((each.input, *each.args), each.kwargs)) for each in found]


def module_samples(info: Any) -> list[Sample]:
    found = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True)
    return [
        Sample(
            info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs),
            (each.forward_input.args, each.forward_input.kwargs),
        )
        for each in found
        if each.forward_input is not None
    ]


def entries() -> Iterator[tuple[str, Callable[[], list[Sample]]]]:
    for info in op_db:
        if torch.float32 in info.supported_dtypes("cpu"):
            yield f"OpInfo {info.full_name}", partial(operator_samples, info)
    for info in module_db:
        yield f"ModuleInfo {info.name}", partial(module_samples, info)


def _inputs(sample: Sample) -> list[Tensor]:
    """A session needs an input, even for a function that takes no tensor."""
    return [x.detach() for x in sample.tensors] or [torch.zeros(1)]


def _example(model: Model, data: list[Tensor], redrawn: list[Tensor]) -> list[Tensor]:
    """Other values that torch accepts. Floats are scaled too, since some samples are the same in every draw."""
    if [(x.shape, x.dtype) for x in data] != [(x.shape, x.dtype) for x in redrawn]:
        redrawn = data
    for source in (redrawn, data):
        example = [x * 0.875 if x.is_floating_point() else x for x in source]
        with contextlib.suppress(Exception):
            model(*example)
            return example
    return data


def _difference(got: Tensor, wanted: Tensor) -> str:
    if not wanted.is_floating_point():
        close = got == wanted
    else:
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        close = torch.isclose(got, wanted, rtol=1e-4, atol=1e-4 + 1e-5 * largest, equal_nan=True)
    return "" if close.all() else f"{got[~close][:4].tolist()} instead of {wanted[~close][:4].tolist()}"


def _eager(model: Model, data: list[Tensor]) -> tuple[Any, bool]:
    """The result, and whether random numbers were drawn for it."""
    before = torch.get_rng_state()
    return model(*data), not torch.equal(before, torch.get_rng_state())


def compare(name: str, sample: Sample, redrawn: Sample) -> tuple[str, str] | None:
    """One of `OUTCOMES`, and the reason. None if eager PyTorch itself fails."""
    model, data = Model(sample, trains=False), _inputs(sample)
    try:
        model(*data)  # A lazy module draws its weights here.
        expected, is_random = _eager(model, data)
    except Exception:
        return None
    example = tuple(_example(model, data, _inputs(redrawn)))
    strategy = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda done, total: None)
    with strategy.build(model, example) as session:
        results = list(session.run(*data).values())
    types, wanted = ([(x.dtype, x.shape) for x in tensors] for tensors in (results, expected))
    if types != wanted:
        return "wrong", f"{types} instead of {wanted}"
    if is_random or "empty" in name:
        return "random", ""
    for got, tensor in zip(results, expected):
        if difference := _difference(got, tensor.detach()):
            return "wrong", difference
    return _compare_gradients(strategy, Model(sample, trains=True), example, data)


def _compare_gradients(
    strategy: ik.IpuStrategy, model: Model, example: tuple[Tensor, ...], data: list[Tensor]
) -> tuple[str, str]:
    reference = copy.deepcopy(model)
    try:
        result, is_random = _eager(reference, data)
        result["loss"].backward()
    except Exception:  # torch has no gradient here
        return "equal", ""
    gradients = {path: x.grad for path, x in reference.named_parameters() if x.grad is not None and x.numel()}
    if is_random or not any(gradient.nan_to_num().any() for gradient in gradients.values()):
        return "equal", ""
    # After one step the momentum buffer is the gradient.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    with strategy.build(model, example, optimizer=optimizer) as session:
        session.run(*data)
        session.sync()
    for path, gradient in gradients.items():
        found = optimizer.state[model.get_parameter(path)].get("momentum_buffer", torch.zeros_like(gradient))
        finite = gradient.isfinite()
        difference = _difference(found[finite], gradient[finite])
        if difference and _difference(found[finite], _in_fp64(reference, data, path)[finite]):
            return "wrong", f"the gradient of {path}: {difference}"
    return "equal", ""


def _in_fp64(reference: Model, data: list[Tensor], path: str) -> Tensor:
    """The exact gradient, for where torch's own rounding exceeds the tolerance."""
    model = copy.deepcopy(reference).double()
    loss = model(*(x.double() if x.is_floating_point() else x for x in data))["loss"]
    return torch.autograd.grad(loss, model.get_parameter(path))[0].float()


def run_entry(name: str, draw: Callable[[], list[Sample]], count: int) -> tuple[str, str] | None:
    """The worst outcome of `count` samples, evenly spaced from the first to the last; of all, for 0."""
    torch.default_generator.manual_seed(0)
    samples, redrawn = draw(), draw()
    sizes = [sum(x.numel() for x in sample.tensors) for sample in samples]
    small = [index for index, size in enumerate(sizes) if size <= max(LARGEST_SAMPLE, min(sizes))]
    if 0 < count < len(small):
        small = [small[round(place)] for place in torch.linspace(0, len(small) - 1, count).tolist()]
    outcomes = []
    for index in small:
        try:
            outcome = compare(name, samples[index], redrawn[index % len(redrawn)])
        except Exception as error:
            is_refusal = isinstance(error, ik.ModelError) and not INTERNAL_ERROR.search(str(error))
            outcome = "refused" if is_refusal else "crashed", f"{type(error).__name__}: {error}"
        if outcome:
            outcomes.append((outcome[0], f"sample {index}: {' '.join(outcome[1].split())}"))
    return max(outcomes, key=lambda outcome: OUTCOMES.index(outcome[0]), default=None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, as in 'OpInfo linalg'")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the refusals too")
    parser.add_argument("--samples", type=int, default=4, help="for each entry (default 4); 0 for all")
    parser.add_argument("--results", type=Path, help="keep outcomes in this file, and skip those that it has")
    parser.add_argument("--again", action="store_true", help="run those of them again that did not pass")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    path = arguments.results
    results = json.loads(path.read_text()) if path and path.exists() else {}

    def keep(name: str, outcome: tuple[str, str] | None) -> None:
        results[name] = outcome
        if path:
            path.write_text(json.dumps(results, indent=0))

    counts: dict[str, Counter[str]] = {"OpInfo": Counter(), "ModuleInfo": Counter()}
    for name, draw in (entry for entry in entries() if re.search(arguments.pattern, entry[0])):
        if name not in results or (arguments.again and results[name] and results[name][0] in OUTCOMES[2:]):
            keep(name, ("crashed", "The process ended."))
            # OpInfo's wrappers reseed, and rewind the generator, which would hide that a function draws.
            with mock.patch("torch.testing._utils.freeze_rng_state", contextlib.nullcontext):  # noqa: SIM117
                with mock.patch("torch.manual_seed"):
                    keep(name, run_entry(name, draw, arguments.samples))
        if results[name]:
            outcome, reason = results[name]
            counts[name.split()[0]][outcome] += 1
            if outcome in OUTCOMES[2 if arguments.verbose else 3 :]:
                print(f"{outcome} {name}, {reason[:300]}", file=sys.stderr, flush=True)
    print(f"| torch {torch.__version__} | {' | '.join(OUTCOMES)} |\n|---|{'---|' * len(OUTCOMES)}")
    for kind, count in counts.items():
        print(f"| {kind} | {' | '.join(str(count[outcome]) for outcome in OUTCOMES)} |")
    return int(any(count["wrong"] or count["crashed"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
