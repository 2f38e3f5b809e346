"""What `ipu-kit serve` does with a job."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_kit.job.deployment import Deployment
from ipu_kit.job.schema import Job
from ipu_kit.job.signals import StopRequest, handling_stop_signals

if TYPE_CHECKING:
    from ipu_kit.serving import Server


def serve_job(
    job: Job,
    server: Server,
    *,
    checkpoint: Path | None = None,
    forward: bool = False,
    pooling: str | None = None,
    batching: bool = True,
) -> dict[str, Any]:
    """Serve until a stop signal. Returns what `ipu-kit serve --json` prints."""
    deployment, stop = Deployment(job, checkpoint, forward=forward), StopRequest()

    def drain(number: int, frame: Any) -> None:
        stop(number, frame)
        server.stop()

    model: Any
    if deployment.generates:
        model, options = deployment.open_generator(candidates="all"), {}
    else:
        options = {
            "tokenizer": deployment.tokenizer,
            "pad_token_id": deployment.pad_token_id,
            "labels": deployment.labels,
            "pooling": pooling
            or (deployment.workload.sentences.pooling if deployment.workload.sentences else "mean"),
            "batching": batching,
        }
        model = deployment.open_session(deployment.inference())
    with model, handling_stop_signals(drain):
        server.run(model, **options)
    return {
        "url": server.url,
        "device": model.device.kind,
        "checkpoint": deployment.checkpoint and str(deployment.checkpoint),
        "signal": stop.name,
    }
