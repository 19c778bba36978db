"""Arrays that are decoded once on each machine, kept as files, and memory-mapped by every worker there.

There are two kinds of lock. An exclusive one is held only while an entry is built or removed, so a machine's workers
can verify an entry at the same time. And a job *pins* each entry that it has used, with a shared lock on its index, so
that no other job evicts it.
"""

import contextlib
import fcntl
import math
import os
import resource
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from partitioning.io import InputError, SagepipeError, fingerprint, log
from partitioning.io.machine import return_freed_memory
from partitioning.io.private import FOLDER_MODE, make_private_folder, private_opener
from partitioning.io.storage import disk_errors_named
from pipeline.config.settings import CacheSettings
from pipeline.stores.cache_entry import INDEX_FILE, Chunks, open_entry, write_entry

_MAX_OPEN_FILES = 1 << 16
_ENTRY_GLOB = "[0-9a-f]" * 32  # matches only fingerprints, so that nothing else is ever evicted
_MAX_TRIES = 3
_EXCLUSIVE_WITHOUT_WAITING = fcntl.LOCK_EX | fcntl.LOCK_NB


class _EntryOnDisk(NamedTuple):
    last_used: float
    size: int
    path: Path


class Cache:
    """A folder of arrays on local disk, with checksums, from which the least recently used are evicted.

    The entries that an instance has returned are kept for as long as it lives, even above the size limit.
    """

    def __init__(self, settings: CacheSettings) -> None:
        self.folder = settings.cache_folder
        self._max_bytes = int(settings.cache_gb * 1e9)
        self._entries_folder = self.folder / "arrays-1"
        self._locks_folder = self.folder / "locks"
        self._pinned_files: list[int] = []  # file descriptors
        # The size of all entries when they were last measured, plus that of those which this instance has built since.
        self._estimated_bytes: float = math.inf
        weakref.finalize(self, _close_all, self._pinned_files)
        _allow_many_open_files()
        self._make_folders()

    def get(self, cache_key: Any, size: int, build: Callable[[], Chunks]) -> dict[str, Tensor]:
        """Returns an entry's arrays by name, as read-only tensors over mapped files.

        Args:
            cache_key: A JSON value that identifies the content.
            size: About how many bytes the entry takes, so that room can be made for it.
            build: Returns the arrays' rows. It is called only if the entry is absent or damaged.
        """
        entry = self._entry_path(cache_key)
        for _ in range(_MAX_TRIES):
            try:
                with disk_errors_named(self.folder):
                    return self._open_or_build(entry, size, build)
            except FileNotFoundError as error:
                if not Path(error.filename or "").is_relative_to(self.folder):
                    raise
                log.warning("The cache %s was deleted while it was in use, and is being filled again.", self.folder)
                self._make_folders()
        raise SagepipeError(f"The cache {self.folder} keeps being deleted. Set --cache-dir; the same command resumes.")

    def find(self, cache_key: Any) -> dict[str, Tensor] | None:
        """Returns an entry's arrays, or None if it is absent or damaged."""
        return self._try_open(self._entry_path(cache_key))

    def _make_folders(self) -> None:
        try:
            make_private_folder(self._entries_folder)
            make_private_folder(self._locks_folder)
            # An earlier release left this folder readable by all. If it is another user's, this fails, as it should.
            self._entries_folder.chmod(FOLDER_MODE)
        except OSError as error:
            raise InputError(f"Cannot keep a cache in {self.folder}: {error.strerror}. Set --cache-dir.") from None

    def _entry_path(self, cache_key: Any) -> Path:
        return self._entries_folder / fingerprint(cache_key)

    def _try_open(self, entry: Path) -> dict[str, Tensor] | None:
        try:
            self._pin(entry)
            return open_entry(entry, verify=True)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def _open_or_build(self, entry: Path, size: int, build: Callable[[], Chunks]) -> dict[str, Tensor]:
        arrays = self._try_open(entry)
        if arrays is not None:
            self._evict(self._max_bytes)
            return arrays

        self._evict(self._max_bytes - size, spared=entry)
        with self._lock(entry, fcntl.LOCK_EX):
            if not (entry / INDEX_FILE).exists():
                return self._build(entry, build)
            self._pin(entry)

        # Either another worker has built it meanwhile, or it is damaged. It is verified without holding the lock.
        arrays = self._try_open(entry)
        if arrays is not None:
            return arrays
        with self._lock(entry, fcntl.LOCK_EX):
            arrays = self._try_open(entry)  # another worker may have repaired it
            if arrays is not None:
                return arrays
            log.warning("The cache entry %s is damaged, and is being rebuilt.", entry)
            return self._build(entry, build)

    def _build(self, entry: Path, build: Callable[[], Chunks]) -> dict[str, Tensor]:
        shutil.rmtree(entry, ignore_errors=True)
        entry.mkdir(FOLDER_MODE)
        try:
            write_entry(entry, build())
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        self._pin(entry)
        return_freed_memory()  # that of the decoded shards
        arrays = open_entry(entry, verify=False)
        self._estimated_bytes += sum(array.nbytes for array in arrays.values())
        return arrays

    def _pin(self, entry: Path) -> None:
        """Keeps other jobs from evicting an entry, for as long as this instance lives."""
        descriptor = os.open(entry / INDEX_FILE, os.O_RDONLY)
        self._pinned_files.append(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def _lock(self, entry: Path, mode: int) -> Iterator[None]:
        # Lock files cannot be removed safely. To bound their number, entries with the same first digits share one.
        with open(self._locks_folder / entry.name[:3], "a", opener=private_opener) as file:
            fcntl.flock(file, mode)
            yield

    def _evict(self, max_bytes: int, spared: Path | None = None) -> None:
        """Removes the least recently used entries until the rest fit in `max_bytes`, or are all in use."""
        if self._estimated_bytes <= max_bytes:  # measuring is slow: it looks at every file of every relation
            return
        entries = sorted(entry for entry in self._measure_entries() if entry.path != spared)
        total_bytes = sum(entry.size for entry in entries)
        for entry in entries:
            if total_bytes > max_bytes and self._remove_unless_in_use(entry.path):
                total_bytes -= entry.size
        self._estimated_bytes = total_bytes

    def _measure_entries(self) -> list[_EntryOnDisk]:
        entries = []
        for path in self._entries_folder.glob(_ENTRY_GLOB):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # another job may be evicting too
                last_used = path.stat().st_mtime
                size = sum(file.stat().st_size for file in path.iterdir())
                entries.append(_EntryOnDisk(last_used, size, path))
        return entries

    def _remove_unless_in_use(self, entry: Path) -> bool:
        """Returns whether it has removed the entry. It does not if any job is building it, or has pinned it."""
        try:
            with self._lock(entry, _EXCLUSIVE_WITHOUT_WAITING), contextlib.ExitStack() as open_files:
                with contextlib.suppress(FileNotFoundError):  # a build that was killed leaves no index
                    index_file = open_files.enter_context(open(entry / INDEX_FILE, "r+"))
                    fcntl.flock(index_file, _EXCLUSIVE_WITHOUT_WAITING)
                shutil.rmtree(entry, ignore_errors=True)
        except BlockingIOError:
            return False
        return True


def _allow_many_open_files() -> None:
    """Each mapped array holds a file open, so a few dozen relations would pass the usual limit of 1,024."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES
    if hard_limit != resource.RLIM_INFINITY:
        wanted = min(wanted, hard_limit)
    if 0 <= soft_limit < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
