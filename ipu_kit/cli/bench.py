"""`ipu-kit bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ipu_kit.cli._options import checkpoint_option, forward_option, job_command
from ipu_kit.cli._output import Report

if TYPE_CHECKING:
    from ipu_kit.job import Job

_LATENCIES = {
    "latency_ms": "Latency of a step",
    "first_token_ms": "Time to the first token",
    "next_token_ms": "Time between tokens",
}


@click.command("bench")
@job_command("bench")
@click.option(
    "--seconds", type=click.FloatRange(0, 86400), default=5, help="How long to measure. Default: 5."
)
@click.option("--train", is_flag=True, help="Time training steps. Nothing is saved.")
@checkpoint_option
@forward_option
@click.option("--prompt-tokens", metavar="N", type=click.IntRange(min=1), help="Default: 32, or what fits.")
@click.option("--new-tokens", metavar="N", type=click.IntRange(min=2), help="Default: 32, or what fits.")
def command(job: Job, **options: Any) -> Report:
    """Measure throughput and latency on the job's device."""
    from ipu_kit.job.benchmark import bench

    result = bench(job, **options)
    unit = "tokens" if result["mode"] == "generation" else "samples"
    shape = f"{result['rows']} rows"
    if unit == "tokens":
        shape += f" of {result['prompt_tokens']} prompt tokens and {result['new_tokens']} new ones"
    lines = [
        *filter(None, [result["note"]]),
        f"{result['mode'].capitalize()} on {result['device']}: {result['runs']} runs of {shape}",
        f"Throughput: {result[f'{unit}_per_second']:,.1f} {unit} a second",
        *(
            f"{title}: {', '.join(f'{name} {value:,.2f} ms' for name, value in result[key].items())}"
            for key, title in _LATENCIES.items()
            if key in result
        ),
    ]
    return Report(result, "\n".join(lines))
