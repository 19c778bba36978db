"""Reads Parquet files as fragments, one for each row group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.io.storage import reading_parquet
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions
from partitioning.tables.types import is_id, plain

_FIX = "Write it again, or move it out of the table's folder."
_INDEX = "index"  # our name for a pandas index that has none


@dataclass(frozen=True, kw_only=True)
class ParquetFragment(Fragment):
    """Consecutive row groups of one Parquet file."""

    groups: tuple[int, ...]
    sources: dict[str, str]  # for each column that the file has, its name in there
    start: int = 0  # of its first group, among all the file's rows

    def joined(self, following: Fragment) -> Fragment | None:
        if following.file != self.file or not isinstance(following, ParquetFragment):
            return None
        if following.groups[0] != self.groups[-1] + 1:  # all the rows between them are deleted
            return None
        return replace(self, groups=self.groups + following.groups, rows=self.rows + following.rows)

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        sources, at = {name: self.sources[name] for name in names if name in self.sources}, self.start
        deleted = self.file.deleted
        with reading_parquet(self.file.url, _FIX) as file:
            for batch in file.iter_batches(rows, self.groups, list(sources.values()), use_threads=False):
                gone = deleted[slice(*np.searchsorted(deleted, [at, at + len(batch)]))] - at
                count, at = len(batch) - len(gone), at + len(batch)
                if len(gone) and sources:
                    batch = batch.take(np.delete(np.arange(len(batch)), gone))
                yield count, {name: batch[source] for name, source in sources.items()}


def parquet_fragments(table_file: TableFile, options: ReadOptions) -> list[Fragment]:
    """Reads a file's footer, and returns a fragment for each row group. A pandas index counts as a column."""
    with reading_parquet(table_file.url, _FIX) as file:
        schema = file.schema_arrow
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    sources = dict(zip(schema.names, schema.names, strict=True))
    if table_file.snapshot_entry:
        schema, sources = table_file.snapshot_entry.applied_to(schema, dict(table_file.hive))
    index: Any  # pandas stores a RangeIndex as only its name, start and step
    index, *more = (schema.pandas_metadata or {}).get("index_columns") or [None]
    unnamed, counted = index if index == "__index_level_0__" and not more else None, None
    whole_range = isinstance(index, dict) and len(range(index["start"], index["stop"], index["step"])) == sum(sizes)
    if whole_range and (name := str(index["name"] or _INDEX)) not in schema.names:
        schema, counted = schema.append(pa.field(name, pa.int64())), (name, index["start"], index["step"])
        unnamed = None if index["name"] else name
    # Every pandas table has an index. It is the id only if no other column could be.
    rivals = {field.name.casefold() for field in schema if field.name != unnamed and is_id(plain(field.type))}
    aliases = {"id": unnamed} if unnamed and rivals <= options.names else {}
    whole = ParquetFragment(
        file=table_file,
        schema=schema.remove_metadata(),
        rows=0,
        skipped={"deleted": len(table_file.deleted)} if len(table_file.deleted) else {},
        groups=(),
        sources=sources,
        counted=counted,
        aliases=aliases,
    )
    starts = np.cumsum([0, *sizes])
    starts, firsts = starts.tolist(), (starts - np.searchsorted(table_file.deleted, starts)).tolist()
    return [
        replace(whole, groups=(n,), start=starts[n], first_row=firsts[n], rows=firsts[n + 1] - firsts[n])
        for n in range(len(sizes))
    ] or [whole]
