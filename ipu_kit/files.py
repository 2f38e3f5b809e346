"""Replaces several files of a folder as one, with nothing but renames, so that it works on NFS too.

The files are written to a staging folder, and one rename commits them. For a new folder, that rename makes
it. In an existing one it makes `.ipu-kit-commit`, whose files then move up one by one. Readers go through
`current_file`, and the next writer finishes an interrupted move.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

_COMMIT = ".ipu-kit-commit"
_STAGING = re.compile(r"\.ipu-kit-partial-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{32}")
# Whether another host's writer lives cannot be asked, so its staging folder is judged by age.
_ABANDONED_AFTER_SECONDS = 3600

_in_use: set[str] = set()


def current_file(folder: Path, name: str) -> Path:
    """Where the latest committed version of `folder / name` is."""
    pending = folder / _COMMIT / name
    return pending if pending.exists() else folder / name


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, its files all replace those of `folder`, durably."""
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    _finish_commit(folder)
    for place in {home, folder.parent}:
        _remove_leftovers(place)
    staging = home / _staging_name()
    _in_use.add(staging.name)
    try:
        staging.mkdir()
        yield staging
        for path in [*staging.iterdir(), staging]:
            _sync(path)
        os.rename(staging, folder if is_new else folder / _COMMIT)
        _sync(home)
        _finish_commit(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        _in_use.discard(staging.name)


def _finish_commit(folder: Path) -> None:
    commit = folder / _COMMIT
    if not commit.is_dir():
        return
    for path in list(commit.iterdir()):
        os.replace(path, folder / path.name)
    _sync(folder)
    commit.rmdir()


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _staging_name() -> str:
    return f".ipu-kit-partial-{_host()}-{os.getpid()}-{uuid.uuid4().hex}"


def _remove_leftovers(place: Path) -> None:
    """Remove the staging folders of killed writers. Failing to is no reason to fail a save."""
    for path in place.glob(".ipu-kit-partial-*"):
        with contextlib.suppress(OSError):
            if _is_abandoned(path):
                # Renamed first, so that a writer wrongly taken for dead cannot commit half a folder.
                shutil.rmtree(path.rename(place / _staging_name()))


def _is_abandoned(path: Path) -> bool:
    writer = _STAGING.fullmatch(path.name)
    if writer is None or path.name in _in_use:
        return False
    if writer["host"] == _host() and os.name == "posix" and not _is_another_live_process(int(writer["pid"])):
        return True
    last_write = max(entry.stat().st_mtime for entry in [path, *path.iterdir()])
    return time.time() - last_write > _ABANDONED_AFTER_SECONDS


def _is_another_live_process(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return pid != os.getpid()  # a restarted container gets its predecessor's id


def _sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def file_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
