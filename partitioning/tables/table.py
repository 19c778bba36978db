"""One of the user's tables, as the fragments of all its files, with one type for each column."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from partitioning.io import Folder, InputError, log
from partitioning.io.storage import is_local
from partitioning.tables.cells import CellStats
from partitioning.tables.dialect import Dialect
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions, named_positions
from partitioning.tables.label_words import with_label_blanks
from partitioning.tables.parquet import parquet_fragments, with_integer_ids
from partitioning.tables.text import TextFragment, read_dialect, text_fragment
from partitioning.tables.types import is_text, plain

_SAMPLED_ROWS = 1 << 16
_SMALL_FILE_BYTES = 1 << 20
T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    """An opened table. Its files' layouts and its columns' types are known, and its rows can be streamed."""

    url: str
    fragments: list[Fragment]  # those that have rows, or one without if there is none
    stats: dict[str, CellStats]  # of the columns that came as text, by their names in lower case
    skipped: dict[str, int]  # the files' other rows, by why they are not read
    label_counts: dict[str, int]  # of each value of the label, if that is text

    @classmethod
    def open(
        cls, url: str, files: list[TableFile], options: ReadOptions, pinned: dict[str, str] | None = None
    ) -> "Table":
        """Reads the Parquet footers, or all of the text.

        `pinned` has the names that column positions stood for in an earlier table. Without it, the first file decides.
        """
        if options.first_id is not None:
            if files[0].snapshot_entry or len({file.hive for file in files}) > 1:
                raise InputError(
                    f"{url} is a Delta, Iceberg or partitioned table, whose rows have no order for --row-number-ids to "
                    "count in. Give it an id column."
                )
            files = sorted(files, key=lambda file: natural_order(file.url))
        if not (fragments := _fragments(files, options)):
            raise InputError(f"{url} is empty: it has neither a header nor a row.")
        by_file = {fragment.file: fragment for fragment in fragments}
        if empty := [file.url for file in files if file not in by_file]:
            log.warning("%d of the %d files of %s are empty, such as %s.", len(empty), len(files), url, empty[0])
        skipped = sum((Counter(fragment.skipped) for fragment in by_file.values()), Counter[str]())
        fragments = [fragment for fragment in fragments if fragment.rows] or fragments[:1]
        stats, pinned = _cell_stats(fragments), _names_of_positions(fragments[0], options) | (pinned or {})
        typed = {fragment.file: _typed(replace(fragment, pinned=pinned), stats, options) for fragment in fragments}
        fragments = [replace(fragment, schema=typed[fragment.file], pinned=pinned) for fragment in fragments]
        fragments = _numbered(with_integer_ids(fragments, options), options)
        fragments, label_counts = with_label_blanks(fragments, options.label)
        return cls(url, fragments, stats, dict(skipped), label_counts)

    @property
    def rows(self) -> int:
        return sum(fragment.rows for fragment in self.fragments)

    def stats_of(self, name: str) -> CellStats:
        """Returns the statistics of a column of text. For Parquet they are of its first rows."""
        there = self.fragments[0].find(name) or ""
        if (
            there.casefold() in self.stats
            or not there
            or not is_text(plain(self.fragments[0].schema.field(there).type))
        ):
            return self.stats.get(there.casefold(), CellStats())
        return CellStats().of(self.head([name], _SAMPLED_ROWS)[name].cast(pa.string()))

    def head(self, names: list[str], rows: int) -> dict[str, pa.Array]:
        """Reads up to `rows` of the first file's first rows."""
        batches = (batch.columns for batch in self.fragments[0].batches(names, rows))
        return next((columns for columns in batches if len(columns[names[0]])), {name: pa.nulls(0) for name in names})

    def split(self, rows: int) -> list[list[Fragment]]:
        """Groups the fragments into lists of about `rows` rows, one for each task."""
        groups: list[list[Fragment]] = []
        filled = rows
        for fragment in self.fragments:
            if not groups or filled + fragment.rows > rows:
                groups.append([fragment])
                filled = 0
            elif both := groups[-1][-1].joined(fragment):
                groups[-1][-1] = both
            else:
                groups[-1].append(fragment)
            filled += fragment.rows
        return groups


def _is_parquet(file: TableFile) -> bool:
    return file.url.lower().endswith(".parquet") or (file.size > 4 and Folder(file.url).read("", 0, 4) == b"PAR1")


def natural_order(name: str) -> str:
    """Returns a sort key by which part-2 comes before part-10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name.casefold())


def _fragments(files: list[TableFile], options: ReadOptions) -> list[Fragment]:
    def each(function: Callable[[TableFile], T], threads: int = 16) -> list[T]:
        if is_local(files[0].url) and max(file.size for file in files) < _SMALL_FILE_BYTES:
            threads = 1  # more would only contend for the GIL
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(functools.partial(_unless_changed, function), files))

    kinds = {
        is_parquet: file for is_parquet, file in zip(each(_is_parquet), files, strict=True) if file.size or is_parquet
    }
    if len(kinds) > 1:
        raise InputError(f"{kinds[False].url} is not Parquet, as {kinds[True].url} is. Move it, or give a glob.")
    if True in kinds:
        found = each(lambda file: parquet_fragments(file, options) if file.size or _is_parquet(file) else [])
        return [fragment for of_file in found for fragment in of_file]
    dialects = _sharing_a_header(dict(zip(files, each(lambda file: read_dialect(file, options)), strict=True)))
    fragments = each(
        lambda file: text_fragment(file, dialect, options) if (dialect := dialects[file]) else None, threads=4
    )
    return [fragment for fragment in fragments if fragment]


def _unless_changed(function: Callable[[TableFile], T], file: TableFile) -> T:
    """Calls `function`. If that refuses a file which has been rewritten meanwhile, the rewrite is reported instead."""
    try:
        return function(file)
    except InputError:
        file.check_unchanged()
        raise


def _sharing_a_header(dialects: dict[TableFile, Dialect | None]) -> dict[TableFile, Dialect | None]:
    """Gives files without a header that of their table, since one that was cut into files may have it only once."""
    headers = {dialect.header: file for file, dialect in dialects.items() if dialect and dialect.header}
    completed = dict(dialects)
    for file, dialect in dialects.items() if headers else ():
        if dialect and not dialect.header:
            header, *others = headers
            if others or len(header) != dialect.width:
                raise InputError(
                    f"{file.url} has no header, and cannot take that of {headers[header].url}. Give all files of the "
                    "table a header, or the same columns."
                )
            completed[file] = replace(dialect, header=header, doubt=None)
    return completed


def _names_of_positions(fragment: Fragment, options: ReadOptions) -> dict[str, str]:
    """Returns the names of the columns that were asked for by position, so that other files are read by name."""
    found = {name: fragment.find(name) for name in options.names if name.isdecimal() and fragment.named}
    return {position: name for position, name in sorted(found.items()) if name and not name.isdecimal()}


def _numbered(fragments: list[Fragment], options: ReadOptions) -> list[Fragment]:
    """Adds a column of row numbers as the ids, under --row-number-ids."""
    if (first := options.first_id) is None:
        return fragments
    numbered, name = [], options.id_columns[0]
    for fragment in fragments:
        if name.casefold() in (column.casefold() for column in fragment.schema.names):
            raise InputError(f"{fragment.file.url} has a column '{name}'. Leave out --row-number-ids, or rename it.")
        kept = [field for field in fragment.schema if not fragment.counted or field.name != fragment.counted[0]]
        schema = pa.schema([*kept, pa.field(name, pa.int64())])
        numbered.append(replace(fragment, schema=schema, counted=(name, first - fragment.first_row, 1)))
        first += fragment.rows
    return numbered


def _cell_stats(fragments: list[Fragment]) -> dict[str, CellStats]:
    stats: dict[str, CellStats] = {}
    for fragment in fragments:
        of_folders = {name: CellStats().of(pa.array([value], pa.string())) for name, value in _hive(fragment).items()}
        for name, more in (of_folders | (fragment.stats if isinstance(fragment, TextFragment) else {})).items():
            stats[name.casefold()] = stats.get(name.casefold(), CellStats()) + more
    return stats


def _hive(fragment: Fragment) -> dict[str, str | None]:
    """Returns the columns that come from folder names such as split=train, and that the file does not store itself."""
    stored = {name.casefold() for name in fragment.schema.names} if fragment.file.hive else set()
    return {name: value for name, value in fragment.file.hive if name.casefold() not in stored}


def _typed(fragment: Fragment, stats: dict[str, CellStats], options: ReadOptions) -> pa.Schema:
    """Returns a fragment's schema, with the types that the whole table's statistics give to its columns of text."""
    verbatim = {
        fragment.find(name) or name for name in (*options.id_columns * (options.first_id is None), *options.verbatim)
    }
    label = fragment.find(options.label) or options.label
    as_text = [*(fragment.schema.names if isinstance(fragment, TextFragment) else []), *_hive(fragment)]
    fields = [] if isinstance(fragment, TextFragment) else list(fragment.schema)
    categories = [fragment.pinned.get(name, name) if fragment.named else name for name in options.categories]
    positions = named_positions([*(field.name for field in fields), *as_text], categories)
    for name in as_text:
        is_category = name not in verbatim and name != label and len(fields) + 1 in positions
        fields.append(pa.field(name, stats[name.casefold()].type(name in verbatim, name == label, is_category)))
    return pa.schema(fields)
