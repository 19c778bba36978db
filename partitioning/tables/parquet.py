"""A table as pieces of Parquet files, which tasks read in batches."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.errors import InputError
from partitioning.storage import filesystem, is_local
from partitioning.tables.files import TableFile


@dataclass(frozen=True)
class Batch:
    """Rows of one file, by the column names that were asked for."""

    url: str
    first_row: int
    columns: dict[str, pa.Array]

    def refuse(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.url}, row {self.first_row + int(row) + 1}: {problem}")


@dataclass(frozen=True)
class Piece:
    """Some row groups of a file."""

    file: TableFile
    schema: pa.Schema
    groups: tuple[int, ...]
    first_row: int
    rows: int

    def find(self, name: str) -> str | None:
        """This file's own spelling of a column name."""
        if name in self.schema.names:
            spellings = [other for other in self.schema.names if other == name]
        else:
            spellings = [other for other in self.schema.names if other.strip().casefold() == name.casefold()]
        if len(spellings) > 1:
            raise InputError(f"{self.file.url} has more than one column '{name}': {spellings}. Rename all but one.")
        return spellings[0] if spellings else None

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        hive = dict(self.file.hive)
        own = {name: self.find(name) or name for name in names}
        first_row = self.first_row
        with _opened(self.file) as file:
            stored = [name for name in dict.fromkeys(own.values()) if name in file.schema_arrow.names]
            for batch in file.iter_batches(rows, self.groups, stored, use_threads=False):
                columns = {
                    name: batch[there]
                    if there in stored
                    else pa.repeat(pa.scalar(hive[there], pa.string()), len(batch))
                    for name, there in own.items()
                }
                yield Batch(self.file.url, first_row, columns)
                first_row += len(batch)
        self.file.check_unchanged()


@dataclass(frozen=True)
class Table:
    url: str
    pieces: list[Piece]  # one for each row group that has rows, or one with no rows if there is none

    @classmethod
    def open(cls, url: str, files: list[TableFile]) -> "Table":
        with ThreadPoolExecutor(16) as pool:
            pieces = [piece for of_file in pool.map(_pieces, files) for piece in of_file]
        return cls(url, [piece for piece in pieces if piece.rows] or pieces[:1])

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def tasks(self, rows: int) -> list[list[Piece]]:
        """The pieces in lots of about `rows` rows."""
        lots: list[list[Piece]] = []
        filled = rows
        for piece in self.pieces:
            if not lots or filled + piece.rows > rows:
                lots.append([])
                filled = 0
            filled += piece.rows
            if lots[-1] and (last := lots[-1][-1]).file == piece.file:
                piece = Piece(
                    last.file, last.schema, last.groups + piece.groups, last.first_row, last.rows + piece.rows
                )
                lots[-1].pop()
            lots[-1].append(piece)
        return lots


def _pieces(table_file: TableFile) -> list[Piece]:
    with _opened(table_file) as file:
        schema = file.schema_arrow
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    for name, _ in table_file.hive:
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
    pieces, first_row = [], 0
    for group, rows in enumerate(sizes):
        pieces.append(Piece(table_file, schema, (group,), first_row, rows))
        first_row += rows
    return pieces or [Piece(table_file, schema, (), 0, 0)]


@contextlib.contextmanager
def reading_parquet(url: str, fix: str) -> Iterator[pq.ParquetFile]:
    """Opens a file to be streamed page by page, and turns damage found in it into an input error."""
    fs, path = filesystem(url)
    try:
        with pa.OSFile(path) if is_local(url) else fs.open(path, "rb") as raw:
            yield pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except FileNotFoundError:
        raise InputError(f"{url} is missing. {fix}") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports bad bytes as a bare OSError; a fault of the store has an errno or a class of its own.
        if isinstance(error, MemoryError) or (
            isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        ):
            raise
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"{url} is cut off, damaged or not Parquet ({reason}). {fix}") from None


@contextlib.contextmanager
def _opened(file: TableFile) -> Iterator[pq.ParquetFile]:
    file.check_unchanged()
    try:
        with reading_parquet(file.url, "Write it again, or move it out of the table's folder.") as opened:
            yield opened
    except InputError:
        file.check_unchanged()  # a rewrite is the likelier cause
        raise
