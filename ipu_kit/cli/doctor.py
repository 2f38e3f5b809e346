"""`ipu-kit doctor`."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

import click

from ipu_kit.cli._options import reporting
from ipu_kit.cli._output import FAILED, Report

_log = logging.getLogger(__name__)


@click.command("doctor")
@reporting
@click.option(
    "--selftest", is_flag=True, help="Also train small models, and compare them with eager PyTorch."
)
@click.option(
    "--device",
    type=click.Choice(["auto", "ipu", "ipu_model", "emulator"]),
    default="auto",
    help="Where the self-test runs.",
)
def command(selftest: bool, device: str) -> Report:
    """Check the SDK, the partition and the device that would be used."""
    from ipu_kit.host.diagnosis import diagnose

    findings = diagnose()
    data: dict[str, Any] = {"findings": [asdict(finding) for finding in findings]}
    lines = [_line(item.status, f"{item.topic}: {item.message}", item.fix) for item in findings]
    failed = any(finding.status == "error" for finding in findings)
    # If `auto` has no device, that finding already says all that the self-test would.
    if selftest and (device != "auto" or findings[-1].status != "error"):
        from ipu_kit.testing.selftest import run_selftest

        data["selftest"] = []
        lines.append("")
        for outcome in run_selftest(device, compilation_progress_logger=lambda *_: None):
            _log.info("Self-test, %s: %s", outcome.name, outcome.status)
            data["selftest"].append(asdict(outcome))
            lines.append(_line(outcome.status, f"{outcome.name}, on {outcome.device}", outcome.detail))
            failed = failed or outcome.status == "failed"
    return Report(data, "\n".join(lines), FAILED if failed else 0)


def _line(status: str, text: str, detail: str) -> str:
    return f"{status:<8}{text}" + (f"\n{'':<8}{detail}" if detail else "")
