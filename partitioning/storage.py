"""A folder at any fsspec URL, whose files appear whole or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from partitioning.errors import InputError
from partitioning.patience import PatientFileSystem


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path in it."""
    try:
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}.") from None
    return fs if is_local(url) else PatientFileSystem(fs), path


def is_store_fault(error: Exception) -> bool:
    """Or else of a file's bytes, which Arrow and gzip report as an OSError with no number."""
    return isinstance(error, MemoryError | ConnectionError | TimeoutError) or bool(getattr(error, "errno", None))


def first_missing(urls: list[str]) -> str | None:
    return next((url for url in urls if not Folder(url).exists()), None)


def is_local(url: str) -> bool:
    return fsspec.core.split_protocol(url)[0] in (None, "file", "local")


def absolute(url: str) -> str:
    """A form of `url` that names the same place from any working directory."""
    if not url:
        raise InputError("A path is empty. Is a shell variable unset?")
    return os.path.abspath(LocalFileSystem._strip_protocol(url)) if is_local(url) else url.rstrip("/")


class Folder:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = absolute(os.fspath(url))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}")

    def _at(self, name: str = "") -> tuple[Any, str]:
        return filesystem(f"{self.url}/{name}" if name else self.url)

    def exists(self, name: str = "") -> bool:
        fs, path = self._at(name)
        return bool(fs.exists(path))

    def is_file(self) -> bool:
        fs, path = self._at()
        return bool(fs.isfile(path))

    def names(self) -> list[str]:
        """What lies directly in the folder; nothing if the folder is absent."""
        fs, path = self._at()
        try:
            entries = [entry.rstrip("/") for entry in fs.ls(path, detail=False)]
        except FileNotFoundError:
            return []
        return sorted(entry.rsplit("/", 1)[-1] for entry in entries if entry != path.rstrip("/"))

    def files(self) -> list[str]:
        """The files at any depth, by their paths from here."""
        fs, path = self._at()
        return sorted(name[len(path) :].lstrip("/") for name in fs.find(path))

    def copy(self, name: str, to: "Folder") -> None:
        """Within one store, and without reading the file: by a hard link, or on the server."""
        (fs, path), (_, target) = self._at(name), to._at(name)
        if not is_local(self.url):
            fs.cp_file(path, target)
            return
        with to.writing(name) as draft:
            try:
                os.link(path, draft)
            except OSError:  # a file system without links
                shutil.copyfile(path, draft)

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        fs, path = self._at(name)
        data: bytes = fs.cat_file(path, start=start, end=stop)
        return data

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A local path to fill. It becomes `name` only if the block ends without an exception."""
        fs, path = self._at(name)
        local = is_local(self.url)
        parent = Path(path).parent if local else Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        draft = parent / f".draft-{uuid.uuid4().hex}"  # readers of a Parquet folder skip names that start with a dot
        try:
            yield draft
            if local:
                os.replace(draft, path)
            else:
                fs.put_file(str(draft), path)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, name: str, *pieces: Any) -> None:
        """Writes buffers one after another."""
        with self.writing(name) as path, path.open("wb") as file:
            file.writelines(pieces)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, allow_nan=False).encode())

    def create(self, name: str, data: bytes) -> None:
        """Writes `name` unless it exists, as one step where the store can."""
        fs, path = self._at(name)
        try:
            if is_local(self.url):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with open(path, "xb") as file:
                    file.write(data)
            else:
                fs.pipe_file(path, data, mode="create")
        except OSError:
            if not fs.exists(path):  # stores report a lost race under various errors
                raise

    def remove(self, name: str = "") -> None:
        """Removes a file or a whole folder, if it is there."""
        fs, path = self._at(name)
        with contextlib.suppress(FileNotFoundError):
            if not is_local(self.url):
                fs.rm(path, recursive=True)
            elif os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)  # `fs.rm` would read brackets in the path as a pattern
            else:
                os.remove(path)
