"""Arrays decoded once on each machine, kept as files and memory-mapped by every worker there.

An exclusive lock is held only while an entry is built or removed, so a machine's workers check theirs side by side. A
job keeps a shared lock on the index of each entry that it has used, and such an entry is not evicted.
"""

import contextlib
import fcntl
import json
import math
import mmap
import os
import resource
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partitioning.io import InputError, SagepipeError, fingerprint, log
from partitioning.io.machine import return_freed_memory
from partitioning.io.private import FOLDER_MODE, make_private_folder, private_opener
from partitioning.io.storage import disk_errors_named
from pipeline.config.settings import CacheSettings

Chunks = Iterable[dict[str, np.ndarray]]
_INDEX = "index.json"
_OPEN_FILES = 1 << 16
_ENTRY_NAMES = "[0-9a-f]" * 32  # a glob for fingerprints, so that nothing else is ever evicted
_CHECKED_AT_ONCE = 1 << 25
_TRIES = 3
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB
_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # by address


def as_tensor(array: np.ndarray) -> Tensor:
    """Returns a tensor over the memory of a NumPy array that may be read-only, and must not be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def releasable(mapping: mmap.mmap) -> np.ndarray:
    """Returns the bytes of a mapped file as an array that `release` works on."""
    array = np.frombuffer(mapping, np.uint8)
    _mappings[array.ctypes.data] = mapping
    return array


def release(rows: Tensor) -> None:
    """Drops the pages of some mapped rows from this process, to keep its memory small. They can still be read again."""
    for address, mapping in list(_mappings.items()):
        if rows.is_cpu and rows.nbytes and 0 <= (start := rows.data_ptr() - address) < len(mapping):
            mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, rows.nbytes + start % mmap.PAGESIZE)


class Cache:
    """A folder of arrays on local disk, with checksums, from which the least recently used are evicted.

    The entries that an instance has returned are kept for as long as it lives, even above the limit.
    """

    def __init__(self, settings: CacheSettings) -> None:
        self.folder, self._limit = settings.cache_folder, int(settings.cache_gb * 1e9)
        self._entries, self._locks = self.folder / "arrays-1", self.folder / "locks"
        self._pins: list[int] = []  # file descriptors
        self._size: float = math.inf  # of all entries when they were last measured, plus those that it has built since
        weakref.finalize(self, _close_all, self._pins)
        _allow_many_open_files()
        self._make_folders()

    def _make_folders(self) -> None:
        try:
            make_private_folder(self._entries)
            make_private_folder(self._locks)
            self._entries.chmod(FOLDER_MODE)  # an earlier release left it open; and another user's is refused here
        except OSError as error:
            raise InputError(f"Cannot keep a cache in {self.folder}: {error.strerror}. Set --cache-dir.") from None

    def get(self, cache_key: Any, size: int, build: Callable[[], Chunks]) -> dict[str, Tensor]:
        """Returns the arrays that a JSON `cache_key` names.

        If they are absent, `build` yields their rows, about `size` bytes.
        """
        for _ in range(_TRIES):
            try:
                with disk_errors_named(self.folder):
                    return self._get(self._entries / fingerprint(cache_key), size, build)
            except FileNotFoundError as error:
                if not Path(error.filename or "").is_relative_to(self.folder):
                    raise
                log.warning("The cache %s was deleted while it was in use, and is being filled again.", self.folder)
                self._make_folders()
        raise SagepipeError(f"The cache {self.folder} keeps being deleted. Set --cache-dir; the same command resumes.")

    def find(self, cache_key: Any) -> dict[str, Tensor] | None:
        """Returns the arrays that `cache_key` names, or None if they are absent or damaged."""
        return self._find(self._entries / fingerprint(cache_key))

    def _find(self, entry: Path) -> dict[str, Tensor] | None:
        try:
            self._pin(entry)
            return _open(entry, check=True)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def _get(self, entry: Path, size: int, build: Callable[[], Chunks]) -> dict[str, Tensor]:
        if (arrays := self._find(entry)) is not None:
            self._evict(self._limit)
            return arrays
        self._evict(self._limit - size, but=entry)
        with self._lock(entry, fcntl.LOCK_EX):
            if not (entry / _INDEX).exists():
                return self._build(entry, build)
            self._pin(entry)  # another worker has built it meanwhile, or it is damaged
        if (arrays := self._find(entry)) is not None:
            return arrays
        with self._lock(entry, fcntl.LOCK_EX):
            if (arrays := self._find(entry)) is not None:  # another worker has mended it
                return arrays
            log.warning("The cache entry %s is damaged, and is being rebuilt.", entry)
            return self._build(entry, build)

    def _build(self, entry: Path, build: Callable[[], Chunks]) -> dict[str, Tensor]:
        shutil.rmtree(entry, ignore_errors=True)
        entry.mkdir(FOLDER_MODE)
        try:
            _write(entry, build())
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        self._pin(entry)
        return_freed_memory()  # of the decoded shards
        arrays = _open(entry, check=False)
        self._size += sum(array.nbytes for array in arrays.values())
        return arrays

    def _pin(self, entry: Path) -> None:
        self._pins.append(os.open(entry / _INDEX, os.O_RDONLY))
        fcntl.flock(self._pins[-1], fcntl.LOCK_SH)

    @contextlib.contextmanager
    def _lock(self, entry: Path, mode: int) -> Iterator[None]:
        # Lock files cannot be removed safely, so entries share a bounded number of them.
        with open(self._locks / entry.name[:3], "a", opener=private_opener) as file:
            fcntl.flock(file, mode)
            yield

    def _evict(self, room: int, but: Path | None = None) -> None:
        """Removes the least recently used entries until the rest fit in `room` bytes, or are all in use."""
        if self._size <= room:  # measuring takes a look at every file, and each relation has entries of its own
            return
        entries = []
        for entry in self._entries.glob(_ENTRY_NAMES):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # another job is evicting too
                entries.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.iterdir()), entry))
        entries = sorted(found for found in entries if found[2] != but)
        total = sum(size for _, size, _ in entries)
        for _, size, entry in entries:
            if total > room:
                with contextlib.suppress(BlockingIOError), self._lock(entry, _AT_ONCE), contextlib.ExitStack() as held:
                    with contextlib.suppress(FileNotFoundError):  # a build that was killed leaves no index
                        fcntl.flock(held.enter_context(open(entry / _INDEX, "r+")), _AT_ONCE)
                    shutil.rmtree(entry, ignore_errors=True)
                    total -= size
        self._size = total


def _allow_many_open_files() -> None:
    """Each mapped array holds a file open, so some dozens of relations would pass the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _write(entry: Path, chunks: Chunks) -> None:
    index: dict[str, dict[str, Any]] = {}
    for chunk in chunks:
        for name, rows in chunk.items():
            mode = "r+b" if name in index else "wb"  # appending would make a deleted file anew, without its first rows
            index.setdefault(name, {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]})["shape"][0] += len(rows)
            with open(entry / name, mode, opener=private_opener) as file:
                file.seek(0, os.SEEK_END)
                file.write(np.ascontiguousarray(rows).data)
    for name, described in index.items():
        described["sum"] = _checksum(_map(entry / name, described))
    with open(entry / _INDEX, "w", opener=private_opener) as text:
        text.write(json.dumps({"arrays": index, "checksum": fingerprint(index)}))


def _open(entry: Path, check: bool) -> dict[str, Tensor]:
    """Maps an entry's arrays. With `check`, it raises ValueError if any has changed."""
    index = json.loads((entry / _INDEX).read_text())
    if index["checksum"] != fingerprint(index["arrays"]):
        raise ValueError("the index has changed")
    arrays = {name: _map(entry / name, described) for name, described in index["arrays"].items()}
    # The kernels trust these indices, so a damaged one must not reach them.
    if check and any(_checksum(array) != index["arrays"][name]["sum"] for name, array in arrays.items()):
        raise ValueError("an array has changed")
    os.utime(entry)
    return {name: as_tensor(array) for name, array in arrays.items()}


def _map(path: Path, described: dict[str, Any]) -> np.ndarray:
    if 0 in described["shape"]:
        return np.empty(described["shape"], described["dtype"])
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return releasable(mapping).view(described["dtype"]).reshape(described["shape"])


def _checksum(array: np.ndarray) -> int:
    data = array.reshape(-1).view(np.uint8)
    whole = len(data) - len(data) % 8
    total = int(data[whole:].sum())
    for start in range(0, whole, _CHECKED_AT_ONCE):
        words = as_tensor(data[start : min(start + _CHECKED_AT_ONCE, whole)].view(np.int64))
        total += int(words.sum())
        release(words)
    return total % 2**64
