"""Facts about this host that a cluster's administrator asks for, to go into error messages."""

from __future__ import annotations

import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import ipu_kit

PARTITION_VARIABLES = ("IPUOF_CONFIG_PATH", "IPUOF_VIPU_API_HOST", "IPUOF_VIPU_API_PARTITION_ID")
PARTITION_FOLDER = "~/.ipuof.conf.d"


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def stack_versions() -> str:
    packages = "".join(f", {name} {installed_version(name)}" for name in ("torch", "onnx"))
    return f"ipu_kit {ipu_kit.__version__}, Python {platform.python_version()}{packages}"


def partition_files() -> list[str]:
    """Where the driver looks for a partition when no variable names one."""
    return sorted(map(str, Path(os.path.expanduser(PARTITION_FOLDER)).glob("*.conf")))


def host_report() -> str:
    """Lines to end a message with."""
    partition = [f"{name}={os.environ.get(name) or '(unset)'}" for name in PARTITION_VARIABLES]
    loaded = filter(sys.modules.get, ("popart", "poptorch"))
    sdk = [f"{name} {getattr(sys.modules[name], '__version__', 'of unknown version')}" for name in loaded]
    return (
        f"\nHost: {platform.node()}\nPartition: {', '.join([*partition, *partition_files()])}"
        f"\nVersions: {', '.join(sdk or ['no Poplar SDK'])}, {stack_versions()}"
    )


def memory_report(pid: int) -> str:
    """A sentence on the host's memory and the share of process `pid`. Empty off Linux, where no SDK runs."""
    host, process = _gigabytes("/proc/meminfo"), _gigabytes(f"/proc/{pid}/status")
    if "MemAvailable" not in host:
        return ""
    own = f", and the compiler holds {process['VmRSS']:.1f} GB" if "VmRSS" in process else ""
    return (
        f" Host memory: {host['MemAvailable']:.1f} GB free of {host['MemTotal']:.1f} GB, "
        f"{host['SwapTotal'] - host['SwapFree']:.1f} GB of swap in use{own}."
    )


def _gigabytes(path: str) -> dict[str, float]:
    try:
        text = Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return {}
    return {name: int(size) * 1024 / 1e9 for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
