"""PopART 3.4's operator, API and option tables. `data/README.md` says where they come from."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

ONNX_DOMAIN = "ai.onnx"
GRAPHCORE_DOMAIN = "ai.graphcore"
NEWEST_OPSET = 11


@lru_cache(maxsize=None)
def _table(name: str) -> dict[str, Any]:
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text(encoding="utf-8"))


def popart_api() -> dict[str, Any]:
    """Signatures, enums and option defaults of the `popart` module."""
    return _table("popart-api")


def popart_ops() -> dict[str, Any]:
    """Versions, gradients and limits of the operators that PopART runs."""
    return _table("popart-ops")


def paddle_options() -> dict[str, Any]:
    """Paddle's names for PopART's session options."""
    return _table("paddle-options")


def poptorch_has(aten_op: str) -> bool:
    """Whether PopTorch compiles this ATen operator as it is. An in-place one counts as its plain form."""
    table = _table("poptorch-ops")
    known = (*table["handlers"], *table["implemented_in_dispatcher"], *table["renamed"])
    plain = re.sub(r"^__i(\w+__)$", r"__\1", aten_op) if aten_op.endswith("__") else aten_op.rstrip("_")
    return aten_op in known or plain in known


def operator(op: str, domain: str = "") -> dict[str, Any] | None:
    """One operator's entry, or None if PopART does not have it."""
    return popart_ops()["ops"].get(domain or ONNX_DOMAIN, {}).get(op)


def popart_limits() -> dict[str, Any]:
    """What PopART's lowering to Poplar, and PopLibs below it, take of each operator."""
    return _table("popart-limits")


def poptorch_option_types() -> dict[str, str]:
    """The keys that PopTorch's option parser has a setter for, and the type that each takes."""
    return _table("poptorch-options")


def limits(op: str) -> dict[str, Any]:
    """One operator's limits, in either domain. They are empty if its lowering has not been read."""
    return popart_limits()["ops"].get(op, {})


@lru_cache(maxsize=None)
def input_types(op: str, index: int) -> tuple[str, ...]:
    """The names of the element types that one input may have."""
    kinds = limits(op)["inputs"]
    return tuple(popart_limits()["element_types"][kinds[min(index, len(kinds) - 1)]])


def reserved_prefixes() -> tuple[str, ...]:
    """Strings that PopART keeps for the names of its own tensors."""
    functions = popart_api()["functions"]
    return tuple(entry["returns"] for name, entry in functions.items() if name.startswith("reserved"))


def onnx_type_code(number: int) -> int:
    """ONNX's code for a `popart.DataType`, which has the same names under other numbers."""
    from onnx import TensorProto  # here, since reading a strategy must not import onnx

    names = {value: name for name, value in popart_api()["enums"]["DataType"].items()}
    return getattr(TensorProto, names.get(number, "UNDEFINED"), TensorProto.UNDEFINED)
