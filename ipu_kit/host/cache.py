"""The executable cache: one folder of PopART's files for each digest of what was compiled.

PopART's own key leaves out the values of constants, so by itself it would run a stale executable after one
changed. A folder counts only once its manifest, written last, vouches for every file in it.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from filelock import FileLock, Timeout

from ipu_kit.errors import ConfigError
from ipu_kit.files import file_checksum, replace_file

FORMAT_VERSION = 1
OTHER_POPART_KEY = (
    "PopART's own key differs: the entry is for another build of the SDK, or another kind of system"
)
_MANIFEST = "entry.json"
_DIGEST = re.compile(r"[0-9a-f]{24}")
_SHOWN_CHANGES = 6


@dataclass(frozen=True)
class CacheStatus:
    hit: bool
    reason: str  # for a miss, what changed since the nearest entry
    path: Path


@dataclass(frozen=True)
class CacheEntry:
    digest: str
    path: Path
    nbytes: int
    last_used: float  # seconds since the epoch
    summary: str


class CacheSlot:
    """The folder for one key. A key maps the names of things that shape an executable to JSON values."""

    def __init__(self, root: str | Path, key: Mapping[str, Any], summary: str) -> None:
        self._key = json.loads(json.dumps(key))
        self._summary = summary
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()[:24]
        self.path = Path(root).expanduser().absolute() / digest

    @contextmanager
    def claimed(self, while_waiting: Callable[[], None]) -> Iterator[CacheStatus]:
        """Keep other jobs out, so that the second of two waits for the first one's compile and then hits."""
        lock = _lock(self.path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            while not _acquire(lock, timeout=0.2):
                while_waiting()
            status = self._status()
            if not status.hit:
                shutil.rmtree(self.path, ignore_errors=True)
                self.path.mkdir()
        except OSError as error:
            lock.release()
            status = self._read_only_hit(error)
        try:
            yield status
        finally:
            if not (self.path / _MANIFEST).exists():
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def commit(self) -> bool:
        """Vouch for the executables that are in the folder now, and say whether any is new."""
        known = (_read_manifest(self.path) or {}).get("files", {})
        new = {file.name: file_checksum(file) for file in self.path.glob("*.popef") if file.name not in known}
        if new:
            manifest = {"format_version": FORMAT_VERSION, "summary": self._summary, "key": self._key}
            with replace_file(self.path / _MANIFEST) as draft:
                draft.write_text(
                    json.dumps({**manifest, "files": {**known, **new}}, indent=1), encoding="utf-8"
                )
        return bool(new)

    def _read_only_hit(self, error: OSError) -> CacheStatus:
        """A finished entry needs no lock to be read. A miss is an error, since its compile would be lost."""
        miss = ""
        with suppress(OSError):
            status = self._status()
            if status.hit:
                return status
            miss = f", and it has no executable for this build ({status.reason})"
        raise ConfigError(
            f"cache_path {self.path.parent} cannot be written: {error.strerror}{miss}. Name another folder."
        ) from error

    def _status(self) -> CacheStatus:
        manifest = _read_manifest(self.path)
        if manifest is not None and all(
            _holds(self.path / name, sum_) for name, sum_ in manifest["files"].items()
        ):
            with suppress(OSError):  # The entry may belong to another user.
                os.utime(self.path / _MANIFEST)
            return CacheStatus(True, "", self.path)
        reason = (
            "the entry was damaged or unfinished" if self.path.exists() else self._changes_since_nearest()
        )
        return CacheStatus(False, reason, self.path)

    def _changes_since_nearest(self) -> str:
        manifests = filter(None, (_read_manifest(entry.path) for entry in list_entries(self.path.parent)))
        changes = min((_changes(manifest["key"], self._key) for manifest in manifests), key=len, default=None)
        if changes is None:
            return "the cache is empty"
        more = f" and {len(changes) - _SHOWN_CHANGES} more" if len(changes) > _SHOWN_CHANGES else ""
        return f"changed since the nearest entry: {', '.join(changes[:_SHOWN_CHANGES])}{more}"


def list_entries(root: str | Path) -> list[CacheEntry]:
    """The entries under `root`, the most recently used first."""
    root = Path(root).expanduser()
    entries = []
    for folder in root.iterdir() if root.is_dir() else ():
        if not (_DIGEST.fullmatch(folder.name) and folder.is_dir()):
            continue
        manifest = _read_manifest(folder)
        with suppress(FileNotFoundError):  # Another job may be pruning.
            nbytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            used = (folder / _MANIFEST if manifest else folder).stat().st_mtime
            summary = manifest["summary"] if manifest else "damaged or unfinished"
            entries.append(CacheEntry(folder.name, folder, nbytes, used, summary))
    return sorted(entries, key=lambda entry: -entry.last_used)


def prune(
    root: str | Path, *, older_than_days: float | None = None, max_bytes: int | None = None
) -> list[CacheEntry]:
    """Remove unfinished entries, those unused for too long, and then the oldest until the rest fit.

    An entry that a job is compiling or loading is left alone.
    """
    removed, kept_bytes = [], 0
    for entry in list_entries(root):
        expired = older_than_days is not None and time.time() - entry.last_used >= older_than_days * 86400
        overflows = max_bytes is not None and kept_bytes + entry.nbytes > max_bytes
        lock = _lock(entry.path)
        if (expired or overflows or _read_manifest(entry.path) is None) and _acquire(lock, timeout=0):
            try:
                shutil.rmtree(entry.path)
            finally:
                lock.release()
            removed.append(entry)
        else:
            kept_bytes += entry.nbytes
    return removed


def _holds(path: Path, digest: str) -> bool:
    return path.is_file() and file_checksum(path) == digest


def _lock(folder: Path) -> FileLock:
    return FileLock(str(folder.with_suffix(".lock")))


def _acquire(lock: FileLock, timeout: float) -> bool:
    try:
        lock.acquire(timeout=timeout)
    except Timeout:
        return False
    return True


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    fields = {"format_version": int, "summary": str, "key": dict, "files": dict}
    whole = isinstance(manifest, dict) and all(
        isinstance(manifest.get(name), kind) for name, kind in fields.items()
    )
    return manifest if whole and manifest["format_version"] == FORMAT_VERSION and manifest["files"] else None


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changed = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    return [_change(name, old.get(name, "unset"), new.get(name, "unset")) for name in changed]


def _change(name: str, old: Any, new: Any) -> str:
    """Digests and other long values would only be noise."""
    return name if max(len(str(old)), len(str(new))) > 40 else f"{name} ({old} -> {new})"
