"""A trainer's step function as a session: cuts its batches into micro-batches, and joins the results again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from ipu_kit.capture.example import common_rows
from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.capture.module.state import ModelState
from ipu_kit.capture.nesting import filled, flattened
from ipu_kit.errors import ConfigError, warn
from ipu_kit.graph.means import are_proportional
from ipu_kit.optim.state import listing
from ipu_kit.strategy import IpuStrategy

Tensors = Dict[str, Tensor]
# Takes a batch, its numbers as scalar tensors, and the mask of its rows. It returns named results, with a "loss"
# in training, and whatever its caller needs to put them back in their places.
Step = Callable[[Any, Tensors, Tensor], Tuple[Tensors, Any]]
SHARE = "share"  # among the numbers: the part of its batch's rows that a micro-batch holds
_RESULT = "result_"


@dataclass(frozen=True)
class Batch:
    data: Any  # tensors with a row for each sample, nested or not
    numbers: dict[str, int] = field(default_factory=dict)
    weight: float = 1.0  # of its loss in the update
    unpadded: Any = None  # `data` before its sequences were padded, if they were

    @property
    def rows(self) -> int:
        return common_rows({name: tuple(x.shape) for name, x in flattened({"batch": self.data}).items()})


@dataclass(frozen=True)
class _MicroBatch:
    inputs: Tensors
    rows: int  # that are no padding


class DeviceStep:
    def __init__(
        self, strategy: IpuStrategy, module: torch.nn.Module, step: Step, example: Batch, **arguments: Any
    ) -> None:
        """`strategy` has a micro-batch size, and `arguments` go to its `build`."""
        self._module, self._step, self._size = module, step, strategy.micro_batch_size or 1
        self._trains = arguments.get("optimizer") is not None
        self._weighs_targets = self._trains and strategy.loss_normalization == "update"
        self._sums: set[str] = set()  # the results that add up over micro-batches; the others are means
        self._over_size: set[str] = set()  # sums that the step divides by len(batch), which counts padding
        self._undecided: set[str] = set()  # those that were zero, where a sum and a mean agree
        self.record: Any = None  # what the step returned beside its results, when it was captured
        self._compared: set[tuple[object, ...]] = set()
        self._layout = self._arguments(example.data, example.numbers, 1)
        strategy = strategy.copy(
            loss_normalization=strategy.loss_normalization
        )  # Its warning does not apply.
        with _forward_replaced(module, self._forward), torch.inference_mode(False):
            inputs = self._cut(example)[0].inputs
            self.session = strategy.build(module, filled(self._layout, inputs), outputs=["*"], **arguments)
        self._adds_means = any(name.startswith(_RESULT) for name in self.session.count_targets(**inputs))
        # A scalar has no batch axis, although it would fit a micro-batch of one row.
        self._axes = {
            name: self.session.batch_axes[_RESULT + name] if rank else None
            for name, rank in self._ranks.items()
        }

    @property
    def _micro_batches(self) -> int:
        """In one call of the session."""
        return self.session.samples_per_step // self._size

    def _forward(self, batch: Any, numbers: Tensors, mask: Tensor, weight: Tensor) -> Tensors:
        with _forward_replaced(self._module, None):
            results, self.record = self._step(batch, {name: each[0] for name, each in numbers.items()}, mask)
        self._ranks = {name: tensor.dim() for name, tensor in results.items()}
        outputs = {_RESULT + name: tensor for name, tensor in results.items()}
        return {**outputs, "loss": results["loss"] * weight[0]} if self._trains else outputs

    def update(self, batches: Sequence[Batch], capacity: int) -> tuple[list[Tensors], Tensors]:
        """One update of up to `capacity` batches: each one's results, and all that the session returned."""
        count = self._micro_batches
        cuts = [self._cut(batch) for batch in batches]
        if any(len(cut) > count // capacity for cut in cuts) or len(batches) > capacity:
            raise self._too_many_rows(batches, capacity)
        terms = [self._terms(batch, cut) for batch, cut in zip(batches, cuts)]
        weights = [
            batch.weight * count * share
            for batch, own in zip(batches, terms)
            for share in self._shares("loss", own)
        ]
        returned = self._run([part for cut in cuts for part in cut], weights)
        parts, joined, start = self._parts(returned), [], 0
        for batch, cut, own in zip(batches, cuts, terms):
            joined.append(self._finish(batch, parts[start : start + len(cut)], cut, own))
            start += len(cut)
        return joined, returned

    def infer(self, batch: Batch) -> Tensors:
        cut, count = self._cut(batch), self._micro_batches
        terms, parts = self._terms(batch, cut), []
        for start in range(0, len(cut), count):
            chosen = cut[start : start + count]
            parts += self._parts(self._run(chosen, [1.0] * len(chosen)))[: len(chosen)]
        return self._finish(batch, parts, cut, terms)

    def _finish(
        self, batch: Batch, parts: list[Tensors], cut: list[_MicroBatch], terms: dict[str, list[float]]
    ) -> Tensors:
        is_whole = len(cut) == 1 and cut[0].rows == self._size
        if not is_whole and any(part[name].any() for name in self._undecided for part in parts):
            undecided = len(self._undecided)
            self._compare(batch, cut, terms)
            if len(self._undecided) < undecided:  # The other kinds of batch saw only its zeros.
                self._compared.clear()
        return self._join(parts, cut, terms)

    def on_host(self, data: Any, numbers: dict[str, int]) -> Tensors:
        """What the step gives in eager PyTorch and eval mode, with the weights that the module last had."""
        return self._eager(self._arguments(data, numbers, Batch(data).rows))

    def _eager(self, arguments: dict[str, Any]) -> Tensors:
        with torch.inference_mode(False), ModelState(self._module, ()).swapped(False), torch.no_grad():
            numbers = {name: each[0] for name, each in arguments["numbers"].items()}
            copies = {name: x.clone() for name, x in flattened({"batch": arguments["batch"]}).items()}
            return self._step(filled(arguments["batch"], copies, ("batch",)), numbers, arguments["mask"])[0]

    @staticmethod
    def _arguments(data: Any, numbers: dict[str, int], rows: int, share: float = 1.0) -> dict[str, Any]:
        """Those of `_forward`. Each has a row for each sample, as the inputs of a session do."""
        columns = {name: torch.full((rows,), value) for name, value in {**numbers, SHARE: share}.items()}
        mask = torch.ones(rows, dtype=torch.bool)
        return {"batch": data, "numbers": columns, "mask": mask, "weight": torch.ones(rows)}

    def _cut(self, batch: Batch) -> list[_MicroBatch]:
        """The last is padded with copies of its rows, so that it holds only values that the model can take."""
        total, cut = batch.rows, []
        for start in range(0, total, self._size):
            rows = min(self._size, total - start)
            chosen = (
                slice(start, start + rows) if rows == self._size else start + torch.arange(self._size) % rows
            )
            inputs = flattened(self._arguments(None, batch.numbers, self._size, rows / total))
            inputs.update({name: x[chosen] for name, x in flattened({"batch": batch.data}).items()})
            inputs["mask"][rows:] = False
            cut.append(_MicroBatch(inputs, rows))
        return cut

    def _run(self, cut: list[_MicroBatch], weights: list[float]) -> Tensors:
        """Copies of the first micro-batch, which count for nothing, fill the step."""
        spare = self._micro_batches - len(cut)
        filled_up = [*cut, *cut[:1] * spare]
        inputs = {name: torch.cat([part.inputs[name] for part in filled_up]) for name in cut[0].inputs}
        if self._weighs_targets:
            inputs["mask"][len(cut) * self._size :] = False
        else:
            inputs["weight"] = torch.tensor([*weights, *[0.0] * spare]).repeat_interleave(self._size)
        return self.session.run(**inputs)

    def _parts(self, returned: Tensors) -> list[Tensors]:
        """The step's results for each micro-batch."""
        count = self._micro_batches
        columns = {
            name: returned[_RESULT + name].chunk(count) if axis == 0 else returned[_RESULT + name].unbind()
            for name, axis in self._axes.items()
        }
        return [{name: parts[index] for name, parts in columns.items()} for index in range(count)]

    def _terms(self, batch: Batch, cut: list[_MicroBatch]) -> dict[str, list[float]]:
        """For each result with no batch axis, the rows or the targets behind it in each micro-batch."""
        rows = [float(part.rows) for part in cut]
        terms = {name: rows for name, axis in self._axes.items() if axis is None}
        if len(cut) > 1:
            counted = [self.session.count_terms(**part.inputs) for part in cut]
            for name in terms:
                counts = [each.get(_RESULT + name, self._size) for each in counted]
                terms[name] = counts if any(counts) and set(counts) != {self._size} else rows
        kind = (len(cut) > 1, cut[-1].rows < self._size, batch.unpadded is not None, self._uneven(cut, terms))
        if any(kind) and kind not in self._compared:
            self._compared.add(kind)
            self._compare(batch, cut, terms)
        return terms

    def _uneven(self, cut: list[_MicroBatch], terms: dict[str, list[float]]) -> frozenset[str]:
        """The results with a mean whose targets are not spread as their `terms` are, so no weighing joins them."""
        if len(cut) == 1 or not self._adds_means:
            return frozenset()
        counted = [self.session.count_targets(**part.inputs) for part in cut]
        return frozenset(
            name
            for name, own in terms.items()
            for counts in zip(*(each.get(_RESULT + name, ()) for each in counted))
            if not are_proportional(counts, own)
        )

    def _shares(self, name: str, terms: dict[str, list[float]]) -> list[float]:
        if name in self._over_size:
            return [self._size / sum(terms[name])] * len(terms[name])
        return [1.0 if name in self._sums else count / sum(terms[name]) for count in terms[name]]

    def _join(self, parts: list[Tensors], cut: list[_MicroBatch], terms: dict[str, list[float]]) -> Tensors:
        joined = {}
        for name, first in parts[0].items():
            values, axis = [part[name] for part in parts], self._axes[name]
            if axis is not None:
                kept = [
                    x.narrow(axis, 0, x.shape[axis] // self._size * part.rows) for x, part in zip(values, cut)
                ]
                joined[name] = torch.cat(kept, axis)
            else:
                total: Any = sum(x.double() * share for x, share in zip(values, self._shares(name, terms)))
                joined[name] = (total if first.is_floating_point() else total.round()).to(first.dtype)
        return joined

    def _compare(self, batch: Batch, cut: list[_MicroBatch], terms: dict[str, list[float]]) -> None:
        """Try once on the host whether cutting and padding change the step's results, and learn which are sums."""
        with preserved_generators():
            whole, again = (self.on_host(batch.unpadded or batch.data, batch.numbers) for _ in range(2))
            parts = [self._eager(filled(self._layout, part.inputs)) for part in cut]
        steady = [name for name in terms if name in whole and torch.equal(whole[name], again[name])]

        # Their values may agree by chance, as at the start of training.
        wrong = set(self._uneven(cut, terms))
        for name in steady:
            values, expected = torch.stack([part[name].double() for part in parts]), whole[name].double()
            shares = torch.tensor(terms[name]).double() / sum(terms[name])
            total = values.sum(0)
            is_sum, is_mean, is_over_size = (
                joined.shape == expected.shape and torch.allclose(joined, expected, 1e-4, 1e-6)
                for joined in (
                    total,
                    torch.tensordot(shares, values, 1),
                    total * self._size / sum(terms[name]),
                )
            )
            self._undecided.discard(name)
            if is_sum != is_mean:
                (self._sums.add if is_sum else self._sums.discard)(name)
            elif not is_sum and is_over_size:
                self._over_size.add(name)
            elif not is_sum:
                wrong.add(name)
            elif name not in self._sums and (len(cut) > 1 or not expected.any()):
                self._undecided.add(name)
        modules = self._module.modules()
        has_statistics = any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in modules)
        if wrong or (has_statistics and self._trains and cut[-1].rows < self._size):
            labels = sorted(set(map(getattr(self.record, "label", str), wrong)))
            what = listing(map(repr, labels)) if wrong else "the statistics of BatchNorm"
            causes = {
                f"cut into micro-batches of {self._size}": len(cut) > 1 and "leave micro_batch_size out",
                "padded with copies of its rows": cut[-1].rows < self._size and "drop the last batch",
                "padded to longer sequences": batch.unpadded and "pad all sequences to one length",
            }
            fixes = {cause: fix for cause, fix in causes.items() if fix}
            warn(
                f"A batch of {batch.rows} rows is {' and '.join(fixes)}, which changes {what}. "
                f"To keep the results exact, {' and '.join(map(str, fixes.values()))}."
            )

    def _too_many_rows(self, batches: Sequence[Batch], capacity: int) -> ConfigError:
        return ConfigError(
            f"An update was compiled for {capacity} batch(es) of {self.session.samples_per_step // capacity} rows, but "
            f"this one has {', '.join(str(batch.rows) for batch in batches)}. Keep both numbers the same throughout."
        )


@contextmanager
def _forward_replaced(module: torch.nn.Module, forward: Callable[..., Any] | None) -> Iterator[None]:
    """A wrapper module would put its own name before every scope and weight. None brings the module's own back."""
    attributes = vars(module)
    saved: dict[str, Any] = {
        name: attributes.pop(name) for name in ("forward", "_own_forward") if name in attributes
    }
    own = saved.get("_own_forward", saved.get("forward"))
    attributes.update(
        {"forward": forward, "_own_forward": own} if forward else {"forward": own} if own else {}
    )
    try:
        yield
    finally:
        for name in ("forward", "_own_forward"):
            attributes.pop(name, None)
        attributes.update(saved)
