"""Fits a strategy to a trainer's batches. The trainer says what an update is, and the strategy how it is cut up."""

from __future__ import annotations

from ipu_kit.errors import ConfigError
from ipu_kit.strategy import IpuStrategy


def for_training(strategy: IpuStrategy, rows: int, batches: int, max_grad_norm: float | None) -> IpuStrategy:
    """For updates of `batches` batches of `rows` rows, each a whole number of micro-batches."""
    if strategy.batches_per_step > 1 or strategy.gradient_reduction != "mean":
        raise ConfigError(
            "Under a trainer, leave batches_per_step and gradient_reduction out of the strategy: the trainer makes "
            "one update at a time, and scales the loss itself."
        )
    if strategy.max_grad_norm not in (None, max_grad_norm):
        raise ConfigError(
            f"The strategy has max_grad_norm={strategy.max_grad_norm}, but the trainer clips at {max_grad_norm}. "
            "Set it in the trainer alone."
        )
    given, replicas = strategy.to_dict(), strategy.replicated_graph_count
    cuts = [
        {"micro_batch_size": rows // parts, "accumulation_factor": batches * parts // replicas}
        for parts in range(1, rows + 1)
        if rows % parts == 0 and batches * parts % replicas == 0
    ]
    for cut in cuts:
        if all(given.get(name, value) == value for name, value in cut.items()):
            return strategy.copy(**cut, max_grad_norm=max_grad_norm)
    listed = ", ".join(" x ".join(map(str, cut.values())) for cut in cuts)
    raise ConfigError(
        f"The trainer's update is {batches} batch(es) of {rows} rows, which the strategy cannot cut up for "
        f"{replicas} replica(s). "
        + (f"micro_batch_size x accumulation_factor can be {listed}." if cuts else "Change the batch size.")
    )


def for_inference(strategy: IpuStrategy, rows: int, batches: int) -> IpuStrategy:
    """One call takes about a batch of `rows`. A pipeline needs a micro-batch for each stage, and gets one."""
    cuts = sum("ipu" in settings for settings in strategy.scopes.values())
    automatic = (strategy.num_ipus or 0) // strategy.replicated_graph_count * strategy.chunks_per_ipu
    # Cuts in the model's code are not known yet, but a depth that does for training does for them.
    depths = (strategy.accumulation_factor, batches, rows // (strategy.micro_batch_size or rows))
    length = max(cuts + 1, automatic, 2, *depths) if strategy.enable_pipelining else 1
    return strategy.copy(
        micro_batch_size=strategy.micro_batch_size or -(-rows // (length * strategy.replicated_graph_count)),
        accumulation_factor=length,
        batches_per_step=1,
        is_training=None,
        enable_stochastic_rounding=False,
    )
