"""Runs the node tests of the installed `onnx` package through `build`, on the emulator, and prints a table.

Data inputs are streamed, and inputs that decide a shape become constants. Tests with strings, types under
8 bits, bfloat16, or sequences as inputs or outputs are left out. Exits with 1 on a wrong answer.

passed   within the test's own tolerance
rounded  outside it, but within one rounding of the largest value, once the inputs are narrowed to 32 bits
random   the test holds one random draw, so only the shape and the dtype can be compared
refused  `build` raised a ModelError

    python scripts/onnx_node_tests.py [-v] [NAME_PATTERN]
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import ipu_kit as ik

OUTCOMES = ("passed", "rounded", "random", "refused", "wrong", "crashed")
SHAPE_LIKE = {
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Compress", "CumProd", "CumSum", "Expand"), (1,)),
    **dict.fromkeys(("LogCumSumExp", "OneHot", "Reshape", "Split", "Squeeze", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("SequenceAt", "SplitToSequence", "Unpack", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Loop"), (0,)),
    **dict.fromkeys(("Col2Im", "DFT", "Dropout"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


def node_tests(pattern: str = "") -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)  # type: ignore[arg-type]
    return [case for case in cases if re.search(pattern, case.name) and _is_ordinary(case)]


def _is_ordinary(case: Any) -> bool:
    infos = (*case.model.graph.input, *case.model.graph.output)
    names = [onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type) for info in infos]
    return all(re.fullmatch(r"BOOL|DOUBLE|FLOAT(16)?|U?INT(8|16|32|64)", name) for name in names)


def shape_like_inputs(model: onnx.ModelProto) -> set[str]:
    """The inputs that decide a shape, directly or through other nodes."""
    names: set[str] = set()
    for node in reversed(model.graph.node):
        positions = (1,) if node.op_type.startswith("Reduce") else SHAPE_LIKE.get(node.op_type, ())
        names.update(name for position, name in enumerate(node.input) if position in positions)
        if node.op_type not in ("Shape", "Size") and not names.isdisjoint(filter(None, node.output)):
            names.update(node.input)
    return names


def _arrays(values: Any) -> list[np.ndarray]:
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    ]


def run_case(case: Any) -> tuple[str, str]:
    """One of `OUTCOMES`, and the reason."""
    inputs = _arrays(case.data_sets[0][0])
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    fixed = shape_like_inputs(model)
    strategy = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda done, total: None)
    streamed = {}
    for info, array in zip(case.model.graph.input, inputs):
        if info.name in fixed:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
        else:
            streamed[info.name] = array
    try:
        session = strategy.build(model, streamed or None)
    except ik.ModelError as error:
        return "refused", str(error)
    with session:
        results = session.run(**streamed)
    return _judge(case, [np.asarray(results[info.name]) for info in model.graph.output])


def _judge(case: Any, results: list[np.ndarray]) -> tuple[str, str]:
    inputs, expected = map(_arrays, case.data_sets[0])
    types, wanted = ([(array.dtype, array.shape) for array in arrays] for arrays in (results, expected))
    if types != wanted:
        return "wrong", f"{types} instead of {wanted}"
    if any(re.match("Bernoulli|Random", node.op_type) for node in case.model.graph.node):
        return "random", ""
    difference = _difference(results, expected, case.rtol, case.atol)
    if not difference:
        return "passed", ""
    narrowed = [x.astype(np.float32).astype(x.dtype) if x.dtype == np.float64 else x for x in inputs]
    feeds = {info.name: array for info, array in zip(case.model.graph.input, narrowed)}
    with np.errstate(all="ignore"):
        reference = _arrays(ReferenceEvaluator(case.model).run(None, feeds))
    floats = [array for array in (*inputs, *reference) if array.dtype.kind == "f"]
    epsilon = np.finfo(np.float16 if any(array.dtype == np.float16 for array in floats) else np.float32).eps
    rounding = epsilon * max(
        (np.abs(array[np.isfinite(array)]).max(initial=1) for array in floats), default=0
    )
    return "wrong" if _difference(results, reference, case.rtol, rounding) else "rounded", difference


def _difference(results: list[np.ndarray], expected: list[np.ndarray], rtol: float, atol: float) -> str:
    for got, wanted in zip(results, expected):
        exact = wanted.dtype.kind != "f"
        close = np.equal(got, wanted) if exact else np.isclose(got, wanted, rtol, atol, equal_nan=True)
        if not close.all():
            return f"{got[~close][:4]} instead of {wanted[~close][:4]}"
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on the tests' names")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every test that did not pass")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ik.IpuKitWarning)
    counts: dict[str, Counter[str]] = {"plain": Counter(), "expanded": Counter()}
    for case in node_tests(arguments.pattern):
        try:
            outcome, reason = run_case(case)
        except Exception as error:
            outcome, reason = "crashed", f"{type(error).__name__}: {error}"
        counts["expanded" if "_expanded" in case.name else "plain"][outcome] += 1
        if outcome in ("wrong", "crashed") or (arguments.verbose and outcome != "passed"):
            print(f"{outcome} {case.name}: {' '.join(reason.split())[:200]}", file=sys.stderr)
    print(f"| onnx {onnx.__version__} | {' | '.join(OUTCOMES)} |\n|---|{'---|' * len(OUTCOMES)}")
    for kind, count in counts.items():
        print(f"| {kind} | {' | '.join(str(count[outcome]) for outcome in OUTCOMES)} |")
    return int(any(count["wrong"] or count["crashed"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
