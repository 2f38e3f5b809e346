"""The pytest plugin: an `ipu_strategy` fixture, and `--ipu-device` to choose where its sessions run."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

from ipu_kit import sdk

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ipu_kit").addoption(
        "--ipu-device",
        choices=("emulator", "ipu_model", "ipu", "auto"),
        help="The device of the ipu_strategy fixture. Default: $IPU_KIT_DEVICE, else the emulator.",
    )
    parser.getgroup("ipu_kit").addoption(
        "--ipu-emulate",
        action="store_true",
        help="Have `import poptorch` and `import popart` give ipu_kit's emulations, as `ipu-kit run --emulate` does.",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.ipu_emulate:
        sdk.emulate(always=True)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return ["ipu_kit: poptorch and popart are emulated"] * config.getoption("--ipu-emulate")


@pytest.fixture
def ipu_strategy(request: pytest.FixtureRequest) -> IpuStrategy:
    """A fresh, seeded IpuStrategy on the device that --ipu-device names. Set its options, or call it with some."""
    from ipu_kit.testing.fixture_strategy import FixtureStrategy

    device = request.config.getoption("--ipu-device") or (
        "auto" if os.environ.get("IPU_KIT_DEVICE") else "emulator"
    )
    return FixtureStrategy(device=device, random_seed=0)
