"""Atomic writes and checksums. Nothing but renames is used, so that it works on NFS too.

Files are written to a staging folder, and one rename commits them. For a new folder, that rename makes it.
In an existing one it makes `.ipu-kit-commit`, whose files then move up one by one. Readers go through
`current_file` or call `finish_commit`, and the next writer finishes an interrupted move.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_COMMIT = ".ipu-kit-commit"
_STAGING = re.compile(r"\.ipu-kit-partial-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{32}")
# Whether another host's writer lives cannot be asked, so its staging folder is judged by age.
_ABANDONED_AFTER_SECONDS = 3600

_in_use: set[str] = set()


def current_file(folder: Path, name: str) -> Path:
    """Where the latest committed version of `folder / name` is."""
    pending = folder / _COMMIT / name
    return pending if pending.exists() else folder / name


def has_user_files(folder: Path) -> bool:
    """Whether the folder holds anything but what killed writers left."""
    return folder.is_dir() and not all(_STAGING.fullmatch(name) for name in os.listdir(folder))


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. If the block ends well, that file replaces `path`, durably."""
    with _staging(path.parent) as staging:
        yield staging / path.name
        _sync(staging / path.name)
        os.replace(staging / path.name, path)
        _sync(path.parent)


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, its files all replace those of `folder`, durably."""
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    finish_commit(folder)
    if not is_new:
        _remove_leftovers(folder.parent)
    with _staging(home) as staging:
        yield staging
        for path in [*staging.iterdir(), staging]:
            _sync(path)
        os.rename(staging, folder if is_new else folder / _COMMIT)
        _sync(home)
        finish_commit(folder)


def finish_commit(folder: Path) -> None:
    """Move committed files into place. A reader may do so beside the writer, so each may find the work done."""
    commit = folder / _COMMIT
    if not os.path.isdir(commit):
        return
    with contextlib.suppress(FileNotFoundError):
        for path in list(commit.iterdir()):
            with contextlib.suppress(FileNotFoundError):
                os.replace(path, folder / path.name)
        _sync(folder)
        commit.rmdir()


@contextlib.contextmanager
def _staging(home: Path) -> Iterator[Path]:
    home.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(home)
    staging = home / _staging_name()
    _in_use.add(staging.name)
    try:
        staging.mkdir()
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        _in_use.discard(staging.name)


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


def index_checksum(index: Mapping[str, Any], name: str) -> str:
    """Of a JSON file `name` that lists its own among its "checksums": over the other values, not the text."""
    others = {key: checksum for key, checksum in index["checksums"].items() if key != name}
    return hashlib.sha256(json.dumps({**index, "checksums": others}, sort_keys=True).encode()).hexdigest()
