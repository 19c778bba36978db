"""The files that a manifest names, with their sizes and digests. A finished folder is read and checked through it."""

import contextlib
import fnmatch
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from partitioning.formats.layout import PARTS, REPORT, REPORT_METRICS, ROTATION, type_folder
from partitioning.io import DamagedError, Digest, Folder, InputError, for_each
from partitioning.io.storage import digest_of, reading_parquet

if TYPE_CHECKING:  # the command imports this module before it has tuned NumPy
    import pyarrow.parquet as pq

ID_VECTORS = "ids"  # the folder of a model's learned id vectors
_REPORTS = (REPORT, REPORT_METRICS)
_NOT_AS_WRITTEN = "is damaged, or is not the file that the manifest describes"


@dataclass(frozen=True)
class Inventory:
    """Reads a finished folder's files, and refuses any that is missing or is not as the manifest recorded it."""

    folder: Folder
    files: dict[str, Any]  # each one's `Digest`, or as much of that as format version 1 tells
    fix: str  # what an error tells the user to do

    def error(self, name: str, problem: str) -> DamagedError:
        """Returns the error for a damaged file, with the advice on how to mend it."""
        fix = "Restore it, or run the job again with --overwrite." if name.endswith(_REPORTS) else self.fix
        return DamagedError(f"{self.folder.url_of(name)} {problem}.", advice=fix)

    def read(self, name: str) -> bytes:
        """Reads a whole file, and checks its digest."""
        with self._present(name):
            data = self.folder.read(name)
        self._compare(name, digest_of([data]))
        if name == ROTATION and not self.files[name] and not _is_rotation(data):
            raise self.error(name, _NOT_AS_WRITTEN)
        return data

    @contextlib.contextmanager
    def parquet(self, name: str, whole: bool) -> Iterator["pq.ParquetFile"]:
        """Opens a Parquet file.

        If the `whole` of it is needed its digest is checked, and otherwise its size and page checksums.
        """
        if not whole:
            self._check_size(name)
        with reading_parquet(self.folder.url_of(name), self.fix, self.read(name) if whole else None) as file:
            yield file

    def check(self, digests: bool) -> list[str]:
        """Raises if a data file is missing, is stray, or has the wrong size or, with `digests`, the wrong digest.

        Returns what is wrong with the reports, which is not fatal, since no job reads them.
        """

        def error_of(name: str) -> InputError | None:
            try:
                if digests:
                    self._verify(name)
                else:
                    self._check_size(name)
            except InputError as error:
                return error
            return None

        errors = dict(zip(self.files, for_each(error_of, self.files), strict=True))
        fatal = [error for name, error in errors.items() if error and not name.endswith(_REPORTS)]
        for name in self._strays():
            fatal.append(DamagedError(f"{self.folder}/{name} is not in the manifest, but would be read. Remove it."))
        if fatal:
            first = DamagedError(*fatal[0].parts, advice=fatal[0].advice)
            raise first.with_advice(f"{len(fatal)} files are at fault in all.") if len(fatal) > 1 else first
        return [str(error) for error in errors.values() if error]

    def _strays(self) -> list[str]:
        """Lists the Parquet parts that a user's reader of the folder would find, and that the manifest lacks."""
        names = self.folder.names()
        parts = fnmatch.filter(names, PARTS)
        for folder in fnmatch.filter(names, type_folder("*")):
            parts += [f"{folder}/{name}" for name in fnmatch.filter((self.folder / folder).names(), PARTS)]
        return [name for name in parts if name not in self.files]

    def digest(self, name: str) -> Digest:
        """Returns a file's digest, which for format version 1 means reading the file."""
        digest: Digest = self.files[name] if "bytes" in self.files[name] else self.folder.digest(name)
        return digest

    def _verify(self, name: str) -> None:
        if self.files[name]:
            with self._present(name):
                self._compare(name, self.folder.digest(name))
        elif name == ROTATION:
            self.read(name)
        else:
            with self.parquet(name, whole=True) as file:
                file.read(use_threads=False)

    def _check_size(self, name: str) -> None:
        with self._present(name):
            size = self.folder.size(name)
        written = self.files[name].get("bytes", size)
        if size != written:
            raise self.error(name, f"is cut off or damaged: it has {size:,} bytes, and was written with {written:,}")

    def _compare(self, name: str, found: Digest) -> None:
        if not found["sha256"].startswith(self.files[name].get("sha256", "")):
            raise self.error(name, _NOT_AS_WRITTEN)

    @contextlib.contextmanager
    def _present(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise self.error(name, "is missing") from None


def _is_rotation(data: bytes) -> bool:
    """Returns whether the bytes are an orthogonal matrix. Format version 1 has no digest to check them by."""
    import numpy as np

    try:
        matrix = np.load(io.BytesIO(data), allow_pickle=False).astype(np.float64)
        return np.allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-4)
    except (ValueError, EOFError):
        return False
