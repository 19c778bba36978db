"""The files that a manifest names, with their sizes and digests. A finished folder is read and checked through it."""

import contextlib
import fnmatch
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from partitioning.errors import DamagedError, InputError
from partitioning.storage import Digest, Folder, digest_of, for_each

if TYPE_CHECKING:  # the command imports this module before it has tuned NumPy
    import pyarrow.parquet as pq

WEIGHTS, ROTATION = "model.safetensors", "_rotation.npy"
CHECKPOINTS = "_checkpoints"
_PARTS = "part-?????.parquet"
_REPORTS = ("report.html", "metrics.jsonl")
_FIXES = {
    "graph": "Restore it, or run the same `sagepipe partition` again, which mends the graph.",
    "model": "Restore it, or train again with --overwrite.",
    "embeddings": "Restore it, or run the same `sagepipe embed` again, which mends the embeddings.",
    "tables": "Restore it, or run the same `sagepipe dataset` again, which mends the tables.",
}
_NOT_AS_WRITTEN = "is damaged, or is not the file that the manifest describes"


@dataclass(frozen=True)
class Inventory:
    folder: Folder
    files: dict[str, Any]  # each one's `Digest`, or as much of that as format version 1 tells
    fix: str

    @classmethod
    def of(cls, folder: Folder, kind: str, manifest: dict[str, Any]) -> "Inventory":
        files = manifest["contents"] if "contents" in manifest else _of_version_1(folder, kind, manifest)
        night = manifest.get("date")
        mend_night = f"Restore it, or make that night again with --date {night}, or delete its folder to withdraw it."
        return cls(folder, files, mend_night if night else _FIXES[kind])

    def error(self, name: str, problem: str) -> DamagedError:
        fix = "Restore it, or run the job again with --overwrite." if name.endswith(_REPORTS) else self.fix
        return DamagedError(f"{self.folder.url_of(name)} {problem}. {fix}")

    def read(self, name: str) -> bytes:
        with self._present(name):
            data = self.folder.read(name)
        self._compare(name, digest_of([data]))
        if name == ROTATION and not self.files[name] and not _is_rotation(data):
            raise self.error(name, _NOT_AS_WRITTEN)
        return data

    @contextlib.contextmanager
    def parquet(self, name: str, whole: bool) -> Iterator["pq.ParquetFile"]:
        """If the `whole` file is needed, its digest is checked. Else its size is, and each page's checksum."""
        from partitioning.tables.parquet import reading_parquet

        if not whole:
            self._check_size(name)
        with reading_parquet(self.folder.url_of(name), self.fix, self.read(name) if whole else None) as file:
            yield file

    def check(self, digests: bool) -> list[str]:
        """Raises unless the data files are all there, with their sizes and perhaps their digests, and no part more.

        Returns what is wrong with the reports, which no job reads.
        """

        def problem(name: str) -> str | None:
            try:
                self._verify(name) if digests else self._check_size(name)
            except InputError as error:
                return str(error)
            return None

        found = dict(zip(self.files, for_each(problem, self.files), strict=True))
        serious = [text for name, text in found.items() if text and not name.endswith(_REPORTS)]
        strays = [name for name in fnmatch.filter(self.folder.names(), _PARTS) if name not in self.files]
        serious += [f"{self.folder}/{name} is not in the manifest, but would be read. Remove it." for name in strays]
        if serious:
            raise DamagedError(serious[0] + f" {len(serious)} files are at fault in all." * (len(serious) > 1))
        return [text for text in found.values() if text]

    def digest(self, name: str) -> Digest:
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
        if size != (written := self.files[name].get("bytes", size)):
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


def _of_version_1(folder: Folder, kind: str, manifest: dict[str, Any]) -> dict[str, Any]:
    """That format has no sizes. It has the first half of the digests of graphs and models, and none of the rest."""
    if kind == "model":
        return {WEIGHTS: {"sha256": manifest["fingerprint"]}}
    if kind == "graph":
        return {
            f"{table}/shard-{number:05}.parquet": {"sha256": shard[f"{table}_digest"]}
            for number, shard in enumerate(manifest["shards"])
            for table in ("nodes", "edges")
        }
    if kind == "tables":
        return {name: {} for name in fnmatch.filter(folder.files(), f"*/{_PARTS}")}
    names = manifest["files"] + [ROTATION] * manifest["rotated"]
    if manifest.get("backfill") is False:  # a night with a feed
        names += [f"_state/{name}" for name in manifest["files"]] + ["_changes/part-00000.parquet"]
    return {name: {} for name in names}


def _is_rotation(data: bytes) -> bool:
    import numpy as np

    try:
        matrix = np.load(io.BytesIO(data), allow_pickle=False).astype(np.float64)
        return np.allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-4)
    except (ValueError, EOFError):
        return False
