"""One of the user's tables, as the fragments of all its files, with one type for each column."""

import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from partitioning.io import Flag, Folder, InputError, log
from partitioning.io.storage import is_local
from partitioning.tables.cells import CellStats
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions, RowCounter, named_positions
from partitioning.tables.label_words import with_label_blanks
from partitioning.tables.parquet import parquet_fragments
from partitioning.tables.text import TextFragment, read_dialect, share_header, text_fragment
from partitioning.tables.typed import memory_fragment, with_integer_ids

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
                    f"{url} is a Delta, Iceberg or partitioned table, whose rows have no order for ",
                    Flag("row_number_ids"),
                    " to count in. Give it an id column.",
                )
            files = sorted(files, key=lambda file: natural_order(file.url))
        fragments = _fragments(files, options)
        if not fragments:
            raise InputError(f"{url} is empty: it has neither a header nor a row.")
        with_content = {fragment.file for fragment in fragments}
        empty = [file.url for file in files if file not in with_content]
        if empty:
            log.warning("%d of the %d files of %s are empty, such as %s.", len(empty), len(files), url, empty[0])
        return cls._from_fragments(url, fragments, options, pinned)

    @classmethod
    def in_memory(
        cls, name: str, rows: pa.Table, options: ReadOptions, pinned: dict[str, str] | None = None
    ) -> "Table":
        """Does as `open`, for an Arrow table. Messages call it `name`, and no file is touched."""
        return cls._from_fragments(name, [memory_fragment(name, rows, options)], options, pinned)

    @classmethod
    def _from_fragments(
        cls, url: str, fragments: list[Fragment], options: ReadOptions, pinned: dict[str, str] | None
    ) -> "Table":
        skipped: Counter[str] = Counter()
        for fragment in _one_for_each_file(fragments):
            skipped.update(fragment.skipped)
        fragments = [fragment for fragment in fragments if fragment.rows] or fragments[:1]
        pinned = _names_of_positions(fragments[0], options) | (pinned or {})
        fragments = [replace(fragment, pinned=pinned) for fragment in fragments]

        stats = _cell_stats(fragments)
        schemas = {fragment.file: _typed(fragment, stats, options) for fragment in _one_for_each_file(fragments)}
        fragments = [replace(fragment, schema=schemas[fragment.file]) for fragment in fragments]
        fragments = with_integer_ids(fragments, options)
        if options.first_id is not None:
            fragments = _numbered(fragments, options.id_columns[0], options.first_id)
        fragments, label_counts = with_label_blanks(fragments, options.label)
        return cls(url, fragments, stats, dict(skipped), label_counts)

    @property
    def rows(self) -> int:
        return sum(fragment.rows for fragment in self.fragments)

    def stats_of(self, name: str) -> CellStats:
        """Returns the statistics of a column of text. For Parquet they are of its first rows."""
        own_name = (self.fragments[0].find(name) or "").casefold()
        if own_name in self.stats or not self.fragments[0].holds_text(name):
            return self.stats.get(own_name, CellStats())
        return CellStats.of(self.head([name], _SAMPLED_ROWS)[name])

    def head(self, names: list[str], rows: int) -> dict[str, pa.Array]:
        """Reads up to `rows` of the first file's first rows."""
        if names:
            for batch in self.fragments[0].batches(names, rows):
                if batch.rows:
                    return batch.columns
        return {name: pa.nulls(0) for name in names}

    def split(self, rows: int) -> list[list[Fragment]]:
        """Groups the fragments into lists of about `rows` rows, one for each task."""
        groups: list[list[Fragment]] = []
        filled = rows
        for fragment in self.fragments:
            if not groups or filled + fragment.rows > rows:
                groups.append([fragment])
                filled = 0
            else:
                both = groups[-1][-1].joined(fragment)
                if both:
                    groups[-1][-1] = both
                else:
                    groups[-1].append(fragment)
            filled += fragment.rows
        return groups


def _one_for_each_file(fragments: list[Fragment]) -> list[Fragment]:
    return list({fragment.file: fragment for fragment in fragments}.values())


def _is_parquet(file: TableFile) -> bool:
    return file.url.lower().endswith(".parquet") or (file.size > 4 and Folder(file.url).read("", 0, 4) == b"PAR1")


def natural_order(name: str) -> str:
    """Returns a sort key by which part-2 comes before part-10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name.casefold())


def _fragments(files: list[TableFile], options: ReadOptions) -> list[Fragment]:
    """Returns the fragments of all files that are not empty, which must all be Parquet or all be text."""
    is_parquet = _for_each_file(_is_parquet, files)
    parquet_files = [file for file in files if is_parquet[file]]
    text_files = [file for file in files if not is_parquet[file]]
    if parquet_files:
        for file in text_files:
            if file.size:
                raise InputError(f"{file.url} is not Parquet, as {parquet_files[0].url} is. Move it, or give a glob.")
        by_file = _for_each_file(lambda file: parquet_fragments(file, options), parquet_files)
        return [fragment for fragments in by_file.values() for fragment in fragments]
    found = _for_each_file(lambda file: read_dialect(file, options), text_files)
    dialects = share_header({file: dialect for file, dialect in found.items() if dialect})
    # Each thread holds a block of text, so there are fewer.
    by_text_file = _for_each_file(lambda file: text_fragment(file, dialects[file], options), list(dialects), threads=4)
    return list(by_text_file.values())


def _for_each_file(function: Callable[[TableFile], T], files: list[TableFile], threads: int = 16) -> dict[TableFile, T]:
    """Calls `function` on several files at a time. If it refuses one that has been rewritten, that is reported."""

    def call(file: TableFile) -> T:
        try:
            return function(file)
        except InputError:
            file.check_unchanged()
            raise

    if files and is_local(files[0].url) and max(file.size for file in files) < _SMALL_FILE_BYTES:
        threads = 1  # more would only contend for the GIL
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(files, pool.map(call, files), strict=True))


def _names_of_positions(fragment: Fragment, options: ReadOptions) -> dict[str, str]:
    """Returns the names of the columns that were asked for by position, so that other files are read by name."""
    found = {name: fragment.find(name) for name in options.names if name.isdecimal() and fragment.named}
    return {position: name for position, name in sorted(found.items()) if name and not name.isdecimal()}


def _numbered(fragments: list[Fragment], name: str, first_id: int) -> list[Fragment]:
    """Adds a column `name` of row numbers, for --row-number-ids."""
    numbered = []
    for fragment in fragments:
        if name.casefold() in (column.casefold() for column in fragment.schema.names):
            raise InputError(
                f"{fragment.file.url} has a column '{name}'. Leave out ", Flag("row_number_ids"), ", or rename it."
            )
        kept = [field for field in fragment.schema if not fragment.counter or field.name != fragment.counter.name]
        schema = pa.schema([*kept, pa.field(name, pa.int64())])
        counter = RowCounter(name, start=first_id - fragment.first_row, step=1)
        numbered.append(replace(fragment, schema=schema, counter=counter))
        first_id += fragment.rows
    return numbered


def _cell_stats(fragments: list[Fragment]) -> dict[str, CellStats]:
    """Adds up the statistics of the columns that come as text: from text files, or from the names of folders."""
    totals: dict[str, CellStats] = {}
    for fragment in fragments:
        stats = {name: CellStats.of(pa.array([value], pa.string())) for name, value in _hive(fragment).items()}
        if isinstance(fragment, TextFragment):
            stats |= fragment.stats
        for name, column_stats in stats.items():
            totals[name.casefold()] = totals.get(name.casefold(), CellStats()) + column_stats
    return totals


def _hive(fragment: Fragment) -> dict[str, str | None]:
    """Returns the columns that come from folder names such as split=train, and that the file does not store itself."""
    if not fragment.file.hive:
        return {}
    stored = {name.casefold() for name in fragment.schema.names}
    return {name: value for name, value in fragment.file.hive if name.casefold() not in stored}


def _typed(fragment: Fragment, stats: dict[str, CellStats], options: ReadOptions) -> pa.Schema:
    """Returns a fragment's schema, with the types that the whole table's statistics give to its columns of text."""
    if isinstance(fragment, TextFragment):
        fields = []
        untyped = [*fragment.schema.names, *_hive(fragment)]
    else:
        fields = list(fragment.schema)
        untyped = list(_hive(fragment))
    id_columns = options.id_columns if options.first_id is None else ()
    verbatim = {fragment.find(name) or name for name in (*id_columns, *options.verbatim)}
    label = fragment.find(options.label) or options.label
    names = [field.name for field in fields] + untyped
    category_positions = named_positions(names, map(fragment.unpinned, options.categories))
    for position, name in enumerate(untyped, len(fields) + 1):
        is_category = name not in verbatim and name != label and position in category_positions
        kind = stats[name.casefold()].type(verbatim=name in verbatim, label=name == label, category=is_category)
        fields.append(pa.field(name, kind))
    return pa.schema(fields)
