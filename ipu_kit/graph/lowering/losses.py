"""Classification losses. Where every target is ignored the loss is 0, as is its gradient."""

from __future__ import annotations

from ipu_kit.graph.dtypes import INT32, Unsupported
from ipu_kit.graph.lowering.rules import Site, choice, rule
from ipu_kit.graph.lowering.value import Value


@rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", note="0, not NaN, if all targets are ignored")
def classification_loss(
    site: Site,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> tuple[Value, ...]:
    choice("reduction", reduction, ("none", "mean", "sum"))
    if labels.is_float or scores.rank < 2 or labels.shape != (scores.shape[0], *scores.shape[2:]):
        raise Unsupported(
            f"Targets of {labels.dtype} {list(labels.shape)} do not fit scores of shape {list(scores.shape)}.",
            "Give one integer class for each row of scores.",
        )
    logs = scores.move_axis(1, -1)
    if site.op == "SoftmaxCrossEntropyLoss":
        logs = logs.op("LogSoftmax", axis=logs.rank - 1)
    loss = _nll(logs, labels.cast(INT32), weights, reduction, ignore_index)
    return (loss, logs.move_axis(-1, 1)) if site.wants(1) else (loss,)


def _nll(
    logs: Value, labels: Value, weights: Value | None, reduction: str, ignore_index: int | None
) -> Value:
    attrs = {"inputIsLogProbability": 1, "ignoreIndex": ignore_index}
    if weights is None:
        # PopART's mean divides by the number of targets that count, or by 1 if there are none.
        return logs.graphcore("Nll", labels, reduction=reduction.capitalize(), **attrs)
    if ignore_index is None:
        shares = weights.take(0, labels)
    else:
        ignored = labels.equals(ignore_index)
        shares = ignored.where(0, weights.take(0, ignored.where(0, labels)))
    losses = logs.graphcore("Nll", labels, reduction="None", **attrs) * shares
    if reduction == "none":
        return losses
    total, weight = (x.reduce("Sum", range(labels.rank)) for x in (losses, shares))
    return total if reduction == "sum" else total / weight.equals(0).where(1, weight)
