"""`ipu-kit generate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import checkpoint_option, job_command
from ipu_kit.cli._output import Report, print_now

if TYPE_CHECKING:
    from ipu_kit.job import Job


@click.command("generate")
@job_command("generate")
@click.option("--prompt", metavar="TEXT", required=True, help="The text to go on from, or the encoder's.")
@click.option(
    "--max-new-tokens", metavar="N", type=click.IntRange(min=1), help="Default: the model's, or 20."
)
@click.option("--chat", is_flag=True, help="Take the prompt for a user's message, in the chat template.")
@checkpoint_option
def command(job: Job, prompt: str, max_new_tokens: int | None, chat: bool, checkpoint: Path | None) -> Report:
    """Stream the text that the model writes for a prompt."""
    from ipu_kit.job.generating import open_generator
    from ipu_kit.job.workload import cache_report

    streams = not click.get_current_context().params["as_json"]
    length = {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    generator, checkpoint = open_generator(job, checkpoint)
    with generator:
        request = generator.submit([{"role": "user", "content": prompt}] if chat else prompt, **length)
        while not request.done:
            generator.step()
            if streams:
                print_now(request.new_text())
    if request.error:
        raise request.error
    data = {
        "text": request.text,
        "tokens": request.tokens,
        "finish_reason": request.finish_reason,
        "device": generator.device.kind,
        "checkpoint": checkpoint and str(checkpoint),
        "cache": cache_report(generator.session),
    }
    return Report(data, click.echo)
