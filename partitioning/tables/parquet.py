"""Parquet files as pieces: one for each row group."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.errors import InputError
from partitioning.storage import filesystem, is_local, is_store_fault
from partitioning.tables.files import TableFile
from partitioning.tables.pieces import Piece, Wanted
from partitioning.tables.types import is_id, plain

_FIX = "Write it again, or move it out of the table's folder."
_INDEX = "index"  # our name for a pandas index that has none


@dataclass(frozen=True, kw_only=True)
class ParquetPiece(Piece):
    groups: tuple[int, ...]
    counted: tuple[str, int, int] | None  # a pandas RangeIndex, which is stored as only its name, start and step

    def joined(self, following: Piece) -> Piece | None:
        if following.file != self.file or not isinstance(following, ParquetPiece):
            return None
        return replace(self, groups=self.groups + following.groups, rows=self.rows + following.rows)

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        with reading_parquet(self.file.url, _FIX) as file:
            there, row = set(file.schema_arrow.names), self.first_row
            for batch in file.iter_batches(rows, self.groups, [n for n in names if n in there], use_threads=False):
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                if self.counted:
                    name, start, step = self.counted
                    columns[name] = pa.array(start + step * np.arange(row, row := row + len(batch)))
                yield len(batch), columns


def parquet_pieces(table_file: TableFile, wanted: Wanted) -> list[Piece]:
    with reading_parquet(table_file.url, _FIX) as file:
        schema = file.schema_arrow
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    index: Any
    index, *more = (schema.pandas_metadata or {}).get("index_columns") or [None]
    unnamed, counted = index if index == "__index_level_0__" and not more else None, None
    whole_range = isinstance(index, dict) and len(range(index["start"], index["stop"], index["step"])) == sum(sizes)
    if whole_range and (name := str(index["name"] or _INDEX)) not in schema.names:
        schema, counted = schema.append(pa.field(name, pa.int64())), (name, index["start"], index["step"])
        unnamed = None if index["name"] else name
    # Every pandas table has an index. It is the id only if no other column could be.
    rivals = {field.name.casefold() for field in schema if field.name != unnamed and is_id(plain(field.type))}
    aliases = {"id": unnamed} if unnamed and rivals <= wanted.names else {}
    whole = ParquetPiece(
        file=table_file, schema=schema.remove_metadata(), rows=0, groups=(), counted=counted, aliases=aliases
    )
    firsts = np.cumsum([0, *sizes]).tolist()
    return [replace(whole, groups=(n,), first_row=firsts[n], rows=rows) for n, rows in enumerate(sizes)] or [whole]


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
        if is_store_fault(error):
            raise
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"{url} is cut off, damaged or not Parquet ({reason}). {fix}") from None
