"""Files and folders at any fsspec URL. A file that is written here appears whole or not at all."""

import contextlib
import contextvars
import errno
import functools
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from partitioning.io.digests import Digest, checksum_of, digest_of
from partitioning.io.errors import InputError
from partitioning.io.private import FILE_MODE
from partitioning.io.retry import RetryingFileSystem

if TYPE_CHECKING:  # the command imports this module before it has tuned NumPy, which pyarrow imports
    import pyarrow.parquet as pq

SCRATCH = "_scratch"  # the folder of a job's working files
DRAFT = ".draft-"  # readers of a Parquet folder skip names that start with a dot
DRAFT_NAMES = re.compile(rf"{re.escape(DRAFT)}[0-9a-f]{{32}}")
TOMBSTONE = b'{"removed_by": '  # how a file starts that `Lease.remove` was cut off from deleting
_STAGED = ".staged"
_BLOCK_BYTES = 8 << 20
_CALLS_AT_ONCE = 16
_LOCAL = LocalFileSystem()

T = TypeVar("T")


def _digest(fs: Any, path: str, name: str) -> Digest:
    """Reads the file at `path`, which a manifest or a receipt calls `name`."""
    summarize = checksum_of if name.startswith(f"{SCRATCH}/") else digest_of
    with fs.open(path, "rb") as file:
        return summarize(iter(functools.partial(file.read, _BLOCK_BYTES), b""))


_recording: contextvars.ContextVar[tuple["Folder", dict[str, Digest]]] = contextvars.ContextVar("recording")


def for_each(function: Callable[[str], T], names: Iterable[str]) -> list[T]:
    """Calls `function` on each name, several at a time, since a remote store spends most of a call waiting."""
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
        return list(threads.map(function, names))


@contextlib.contextmanager
def disk_errors_named(folder: str | Path) -> Iterator[None]:
    """Names `folder` in any OSError of the block that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(folder)
        raise


def filesystem(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of `url`, and the path in it. A remote one retries its calls."""
    if url.startswith("/"):  # fsspec's look-up would take longer than reading a small file
        return _LOCAL, url.rstrip("/") or "/"
    try:
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}.") from None
    if not is_local(url):
        fs = RetryingFileSystem(fs, url, path)
    return fs, path


def is_store_fault(error: Exception) -> bool:
    """Returns whether an error is the storage's. Arrow and gzip report damaged bytes as an OSError with no number."""
    return isinstance(error, MemoryError | ConnectionError | TimeoutError) or bool(getattr(error, "errno", None))


def first_missing(urls: list[str]) -> str | None:
    """Returns the first of `urls` that this machine cannot see, if there is one."""
    return next((url for url in urls if not Folder(url).exists()), None)


def is_local(url: str) -> bool:
    return fsspec.core.split_protocol(url)[0] in (None, "file", "local")


def absolute(url: str) -> str:
    """Returns a form of `url` that names the same place from any working directory."""
    if not url:
        raise InputError("A path is empty. Is a shell variable unset?")
    return os.path.abspath(LocalFileSystem._strip_protocol(url)) if is_local(url) else url.rstrip("/")


class Folder:
    """A folder on the local disk or in an object store. `folder / name` is a folder in it."""

    def __init__(self, url: str | os.PathLike[str], staged: bool = False) -> None:
        """A `staged` folder stores Parquet under another extension, so that a search for `**/*.parquet` misses it."""
        self.url = absolute(os.fspath(url))
        self.staged = staged

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}", self.staged)

    def url_of(self, name: str) -> str:
        """Returns the URL at which a file of this folder is stored."""
        if not name:
            return self.url
        if self.staged and name.endswith(".parquet"):
            name += _STAGED
        return f"{self.url}/{name}"

    def _at(self, name: str = "") -> tuple[Any, str]:
        return filesystem(self.url_of(name))

    def exists(self, name: str = "") -> bool:
        fs, path = self._at(name)
        return bool(fs.exists(path))

    def is_file(self) -> bool:
        fs, path = self._at()
        return bool(fs.isfile(path))

    def names(self) -> list[str]:
        """Lists what lies directly in the folder, which is nothing if the folder is absent."""
        fs, path = self._at()
        try:
            entries = [entry.rstrip("/") for entry in fs.ls(path, detail=False)]
        except FileNotFoundError:
            return []
        return sorted(entry.rsplit("/", 1)[-1] for entry in entries if entry != path.rstrip("/"))

    def files(self) -> list[str]:
        """Lists the files at any depth, by their paths from this folder."""
        fs, path = self._at()
        names = [name[len(path) :].lstrip("/") for name in fs.find(path)]
        if self.staged:
            names = [name.removesuffix(_STAGED) for name in names]
        return sorted(names)

    def size(self, name: str) -> int:
        fs, path = self._at(name)
        return int(fs.info(path)["size"])

    def digest(self, name: str) -> Digest:
        return _digest(*self._at(name), name)

    def copy(self, name: str, to: "Folder", new_name: str | None = None) -> None:
        """Copies a file within one store, on the server if it has one. Changing one copy leaves the other as it is."""
        fs, path = self._at(name)
        if is_local(self.url):
            with to._drafting(new_name or name) as draft:
                shutil.copyfile(path, draft)
        else:
            fs.cp_file(path, to._at(new_name or name)[1])

    def link(self, name: str, to: "Folder") -> None:
        """Does as `copy`, but by a hard link where it can. That is only for a file that is about to be removed here."""
        if not is_local(self.url):
            self.copy(name, to)
            return
        with to._drafting(name) as draft:
            try:
                os.link(self.url_of(name), draft)
            except OSError:  # a file system without links
                shutil.copyfile(self.url_of(name), draft)

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Reads a file, or a range of its bytes."""
        fs, path = self._at(name)
        data: bytes = fs.cat_file(path, start=start, end=stop)
        return data

    def read_json(self, name: str) -> Any:
        """Reads a JSON file. A tombstone, which an interrupted delete leaves, counts as no file."""
        data = self.read(name)
        if data.startswith(TOMBSTONE):
            raise FileNotFoundError(self.url_of(name))
        return json.loads(data)

    def has_json(self, name: str) -> bool:
        """Returns whether `read_json` would find the file, be it damaged or not."""
        try:
            return not self.read(name).startswith(TOMBSTONE)
        except (FileNotFoundError, NotADirectoryError):
            return False

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, Digest]]:
        """Yields a dict that gets the digest of each file that this thread writes here during the block."""
        files: dict[str, Digest] = {}
        token = _recording.set((self, files))
        try:
            yield files
        finally:
            _recording.reset(token)

    def recorded(self, name: str) -> Digest:
        """Returns the digest of a file that this thread has written, in a `recording` of this or an outer folder."""
        root, files = _recording.get()
        return files[f"{self}/{name}".removeprefix(f"{root}/")]

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a local path to fill. It becomes the file `name` only if the block ends without an exception."""
        with self._drafting(name) as draft:
            yield draft
            root, files = _recording.get((None, {}))
            url = f"{self}/{name}"
            if root and url.startswith(f"{root}/"):
                from_root = url.removeprefix(f"{root}/")
                files[from_root] = _digest(_LOCAL, str(draft), from_root)

    @contextlib.contextmanager
    def _drafting(self, name: str) -> Iterator[Path]:
        fs, path = self._at(name)
        local = is_local(self.url)
        parent = Path(path).parent if local else Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        draft = parent / f"{DRAFT}{uuid.uuid4().hex}"
        try:
            with disk_errors_named(parent):
                if not local:
                    draft.touch(FILE_MODE)  # all users of the machine can look into that folder
                yield draft
            if local:
                os.replace(draft, path)
            else:
                fs.put_file(str(draft), path)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, name: str, *pieces: Any) -> None:
        """Writes a file from one or more buffers."""
        with self.writing(name) as path, path.open("wb") as file:
            file.writelines(pieces)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, allow_nan=False).encode())

    def create(self, name: str, data: bytes) -> None:
        """Writes a file unless it exists, atomically where the store can. The caller reads it back to learn who won."""
        fs, path = self._at(name)
        try:
            if is_local(self.url):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with disk_errors_named(path), open(path, "xb") as file:
                    file.write(data)
            else:
                fs.pipe_file(path, data, mode="create")
        except OSError as error:
            if error.errno == errno.ENOSPC or not fs.exists(path):  # stores report a lost race under various errors
                raise

    def remove(self, name: str = "") -> None:
        """Removes a file or a whole folder, if it is there. What cannot be removed raises."""
        fs, path = self._at(name)
        with contextlib.suppress(FileNotFoundError):
            if not is_local(self.url):
                # One by one, because s3fs drops the errors of a bulk delete, and reads brackets as a pattern.
                for_each(functools.partial(_remove_file, fs), fs.find(path))
                if not glob.has_magic(path) and fs.isdir(path):  # some stores keep an emptied folder
                    fs.rm(path, recursive=True)
            elif os.path.isdir(path) and not os.path.islink(path):
                # Renamed first, so that it is gone in one step even for a process that still writes into it.
                away = os.path.join(os.path.dirname(path), f"{DRAFT}{uuid.uuid4().hex}")
                os.rename(path, away)
                shutil.rmtree(away)
            else:
                os.remove(path)

    def remove_if_empty(self) -> None:
        if is_local(self.url):
            with contextlib.suppress(OSError):
                os.rmdir(self.url)


def _remove_file(fs: Any, path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(path)


def fingerprint(value: Any) -> str:
    """Returns a short digest of a JSON value, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@contextlib.contextmanager
def reading_parquet(url: str, fix: str, data: bytes | None = None) -> Iterator["pq.ParquetFile"]:
    """Opens a file to be streamed page by page, and turns damage found in it into an input error.

    `data` is the file's content, if that has been read already.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    fs, path = filesystem(url)
    try:
        if data:
            raw = pa.BufferReader(data)
        elif is_local(url):
            raw = pa.OSFile(path)
        else:
            raw = fs.open(path, "rb")
        with raw:
            yield pq.ParquetFile(
                raw,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Spark's INT96 overflows as nanoseconds, so that 9999 becomes 1816
            )
    except FileNotFoundError:
        raise InputError(f"{url} is missing. {fix}") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if is_store_fault(error):
            raise
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"{url} is cut off, damaged or not Parquet ({reason}). {fix}") from None
