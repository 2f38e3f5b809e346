"""`ipu-kit serve`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click

from ipu_kit.cli._options import checkpoint_option, forward_option, job_command
from ipu_kit.cli._output import Report
from ipu_kit.serving.limits import Limits

if TYPE_CHECKING:
    from ipu_kit.job import Job

_MIB = 1 << 20


def _limit(flag: str, least: float, default: float, text: str) -> Any:
    kind = (click.IntRange if isinstance(default, int) else click.FloatRange)(min=least)  # type: ignore[arg-type]
    return click.option(flag, metavar="N", type=kind, default=default, help=f"{text} Default: {default:g}.")


@click.command("serve")
@job_command("serve")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000. 0 takes a free one."
)
@click.option("--name", help="The model's name in requests. Default: the job file's stem.")
@click.option("--api-key", metavar="KEY", help="Require this bearer token. Default: $IPU_KIT_API_KEY.")
@checkpoint_option
@forward_option
@click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "last", "max"]),
    help="How states become an embedding. Default: the model's, or mean.",
)
@click.option("--no-batching", is_flag=True, help="Give each request steps of its own.")
@_limit("--batch-wait-ms", 0, Limits.batch_wait * 1000, "How long a step waits for more rows.")
@_limit("--max-body-mb", 1, Limits.max_body // _MIB, "The largest request, in MiB.")
@_limit("--max-answer-mb", 1, Limits.max_answer // _MIB, "The most output for a request, in MiB.")
@_limit("--max-rows", 1, Limits.max_rows, "The most rows, texts or prompts in a request.")
@_limit("--max-queue", 0, Limits.max_queue, "The most requests that wait for a step.")
@_limit("--drain-timeout", 0, float(Limits.drain_timeout), "Seconds to finish requests in after SIGTERM.")
def command(job: Job, **options: Any) -> Report:
    """Serve the model over HTTP: the Open Inference Protocol, and OpenAI's API."""
    from ipu_kit.job.serving import serve_job
    from ipu_kit.serving import Server

    limits = Limits(
        max_body=options["max_body_mb"] * _MIB,
        max_answer=options["max_answer_mb"] * _MIB,
        batch_wait=options["batch_wait_ms"] / 1000,
        **{name: options[name] for name in ("max_rows", "max_queue", "drain_timeout")},
    )
    name = job.file.stem if options["name"] is None and job.file else options["name"]
    # Not click's envvar, which takes an empty variable for none: a secret that failed to arrive would open the server.
    key = os.environ.get("IPU_KIT_API_KEY") if options["api_key"] is None else options["api_key"]
    with Server(name, host=options["host"], port=options["port"], api_key=key, limits=limits) as server:
        result = serve_job(
            job,
            server,
            batching=not options["no_batching"],
            **{name: options[name] for name in ("checkpoint", "forward", "pooling")},
        )
    return Report({"name": name, **result}, f"Stopped on {result['signal']}.")
