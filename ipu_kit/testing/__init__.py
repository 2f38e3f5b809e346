"""For users' own tests, which then run on the emulator in CI and on an IPU unchanged.

pytest imports this package on every start, for `plugin`, so it loads torch only when it is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ConfigError, raise_problems

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

__all__ = ["assert_matches_torch"]


def assert_matches_torch(
    model: Any,
    inputs: Any,
    strategy: IpuStrategy | None = None,
    *,
    loss: Any = None,
    target: str | None = None,
    optimizer: Any = None,
    outputs: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
) -> None:
    """Run one step on the strategy's device, and compare it with eager PyTorch. The model is not changed.

    `inputs` is cut or repeated to the rows of a step, and dropout is off on both sides. With a `loss` or an
    `optimizer` the gradients are compared too. A tensor may differ by `rtol` of its largest value, plus `atol`;
    by default 1e-4 in fp32 and 3e-2 in fp16.
    """
    __tracebackhide__ = True
    from ipu_kit.capture.example import read_example
    from ipu_kit.optim import Optimizer
    from ipu_kit.prepare.frontend import capture, lower
    from ipu_kit.prepare.request import Request
    from ipu_kit.runtime.build import prepare_all_outputs
    from ipu_kit.runtime.verify import verify
    from ipu_kit.strategy import IpuStrategy

    if strategy is not None and not isinstance(strategy, IpuStrategy):
        raise ConfigError(
            f"The third argument must be an IpuStrategy, not {type(strategy).__name__}. "
            "Call assert_matches_torch(model, inputs, strategy)."
        )
    strategy = IpuStrategy(device="emulator") if strategy is None else strategy.copy()
    optimizer = Optimizer("sgd") if optimizer is None and loss is not None else optimizer
    request = Request(model, inputs, loss, target, optimizer, outputs)
    prepared = prepare_all_outputs(strategy, lower(strategy, capture(strategy, request)))
    raise_problems(prepared.graph.problems)
    example = read_example(inputs, request.module, has_loss=loss is not None, target=target)
    differences = verify(prepared, request, example, rtol=rtol, atol=atol)
    if differences:
        raise AssertionError("\n".join(map(str, differences)))
