"""Propagate shardings through one operator, from its inputs or from its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, List, Tuple

from ipu_kit.errors import near_matches
from ipu_kit.parallel.spmd.rules import RULES, Labels, Notation
from ipu_kit.parallel.spmd.tensor_spec import WHOLE, ShardingError, TensorSpec, integers

Specs = Tuple[List[TensorSpec], List[TensorSpec]]


def infer_forward(op: str, mesh: Sequence[int], inputs: Sequence[TensorSpec], **attrs: Any) -> Specs:
    """The specs that `op`'s inputs must be brought to, and those that its outputs then have."""
    _check_specs(mesh, inputs, "inputs")
    return propagate_forward(notation_of(op, inputs, attrs), mesh, inputs)


def infer_backward(
    op: str, mesh: Sequence[int], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], **attrs: Any
) -> Specs:
    """Input and output specs that give `outputs`, as nearly as `op` can. Only the inputs' shapes count."""
    _check_specs(mesh, inputs, "inputs")
    _check_specs(mesh, outputs, "outputs")
    notation = notation_of(op, inputs, attrs)
    shapes = [spec.shape for spec in outputs]
    if shapes != notation.output_shapes:
        raise ShardingError(f"{op} gives outputs of shapes {notation.output_shapes}, not {shapes}.", "rank")
    return propagate_backward(notation, mesh, inputs, outputs)


def notation_of(op: str, inputs: Sequence[TensorSpec], attrs: Mapping[str, Any]) -> Notation:
    if not isinstance(op, str) or op not in RULES:
        offer = near_matches(op, RULES) or f" There are rules for {', '.join(sorted(RULES))}."
        raise ShardingError(f"There is no rule for {op!r}.{offer}", "op")
    signature = inspect.signature(RULES[op])
    try:
        signature.bind(*inputs, **attrs)
    except TypeError as error:
        raise ShardingError(f"The rule for {op} takes {', '.join(signature.parameters)}: {error}.") from None
    return RULES[op](*inputs, **attrs)


def propagate_forward(notation: Notation, mesh: Sequence[int], inputs: Sequence[TensorSpec]) -> Specs:
    notation.check_forward()
    claims = _claims(notation.inputs, inputs, settle=notation.precedence is not None)
    dims = _grant(claims, notation.precedence or list(claims))
    return _specs(notation, mesh, inputs, dims, inputs[0].partial if notation.keeps_partial else [])


def propagate_backward(
    notation: Notation, mesh: Sequence[int], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Specs:
    if not notation.reversible:
        raise ShardingError("Reverse propagation needs operands with two or more axes.", "rank")
    claims = _claims(notation.outputs, outputs, settle=False)
    return _specs(notation, mesh, inputs, _grant(claims, list(claims)), [])


def _check_specs(mesh: Sequence[int], specs: Sequence[TensorSpec], name: str) -> None:
    if min(integers(mesh, "mesh"), default=0) < 1:
        raise ShardingError(f"mesh must list one or more positive sizes, such as [2, 4], not {mesh}.", "mesh")
    if not isinstance(specs, (list, tuple)) or not all(isinstance(spec, TensorSpec) for spec in specs):
        raise ShardingError(f"{name} must be a list of TensorSpec, not {specs!r}.")
    for spec in specs:
        spec.check_fits(mesh)


def _claims(labels: list[Labels], specs: Sequence[TensorSpec], *, settle: bool) -> dict[str, list[int]]:
    """The mesh dims that the tensors want for each label, in the order of the first claims."""
    claims: dict[str, list[int]] = {}
    for names, spec in zip(labels, specs):
        for name, dim in zip(names, spec.dims_mapping):
            if name is None or dim == WHOLE:
                continue
            wanted = claims.setdefault(name, [])
            if dim not in wanted:
                wanted.append(dim)
            if len(wanted) > 1 and not settle:
                raise ShardingError(
                    f"The mappings {[spec.dims_mapping for spec in specs]} cut {name} along mesh dims "
                    f"{wanted[0]} and {wanted[1]}. Use the same one, or -1 in one of the tensors.",
                    "axis_conflict",
                )
    return claims


def _grant(claims: Mapping[str, list[int]], order: Sequence[str]) -> dict[str, int]:
    """Give each mesh dim to the first label that wants it and has none yet."""
    dims: dict[str, int] = {}
    for name in order:
        free = [dim for dim in claims.get(name, []) if dim not in dims.values()]
        if free:
            dims[name] = free[0]
    return dims


def _specs(
    notation: Notation,
    mesh: Sequence[int],
    inputs: Sequence[TensorSpec],
    dims: dict[str, int],
    kept: list[int],
) -> Specs:
    """All specs, given the mesh dim of each cut label and the partial dims that pass straight through."""
    tensors = [
        *zip(notation.inputs, (spec.shape for spec in inputs)),
        *zip(notation.outputs, notation.output_shapes),
    ]
    if notation.even_blocks:
        sizes = [pair for names, shape in tensors for pair in zip(names, shape)]
        uneven = {name for name, size in sizes if name in dims and size % mesh[dims[name]]}
        dims = {name: dim for name, dim in dims.items() if name not in uneven}
    summed = [dim for name, dim in dims.items() if not any(name in names for names in notation.outputs)]
    specs = [
        TensorSpec(
            shape,
            [WHOLE if name is None else dims.get(name, WHOLE) for name in names],
            kept if index < len(inputs) else kept + summed,
        )
        for index, (names, shape) in enumerate(tensors)
    ]
    return specs[: len(inputs)], specs[len(inputs) :]
