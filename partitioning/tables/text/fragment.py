"""Reads a whole text file: once to count its rows and type its columns, and once more in a task."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from partitioning.io import Flag, InputError, log
from partitioning.tables.cells import CellStats, convert
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions, named_positions
from partitioning.tables.text.dialect import Dialect
from partitioning.tables.text.doubts import check_first_row, check_totals, uneven_advice
from partitioning.tables.text.quotes import check_quotes, quoted_like_comments, uses_quotes
from partitioning.tables.text.rows import UnevenLineError, read_rows


@dataclass(frozen=True, kw_only=True)
class TextFragment(Fragment):
    """One whole text file."""

    dialect: Dialect
    stats: dict[str, CellStats]

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        own_names = [name for name in names if name in self.stats]
        only = None
        if Counter(self.skipped) == Counter(self.dialect.above):  # every line below the header is a row
            only = own_names or self.dialect.names[:1]
        for cells in read_rows(self.file.url, self.dialect, Counter(), only):
            columns = {name: convert(cells[name], self.schema.field(name).type) for name in own_names}
            count = len(next(iter(cells.values())))
            for start in range(0, count, rows):
                yield min(rows, count - start), {name: column.slice(start, rows) for name, column in columns.items()}


def text_fragment(file: TableFile, dialect: Dialect, options: ReadOptions) -> TextFragment:
    """Reads and checks a whole file. Its columns stay text until `Table` types them, by the cells of all files."""
    if dialect.doubt:
        raise dialect.doubt
    if uses_quotes(file.url, dialect):
        check_quotes(file.url, dialect)
        dialect = replace(dialect, not_comments=quoted_like_comments(file.url, dialect))
    may_be_names = (*options.id_columns, *options.verbatim, *options.categories, options.label, "1", "2")
    spelling_matters = named_positions(dialect.names, may_be_names)
    stats = dict.fromkeys(dialect.names, CellStats())
    skipped = Counter(dialect.above)
    rows = 0
    last_block: list[pa.Array] = []
    try:
        for cells in read_rows(file.url, dialect, skipped):
            for position, (name, column) in enumerate(cells.items(), 1):
                stats[name] = stats[name].counting(column, spellings=position in spelling_matters)
            block = list(cells.values())
            if len(block[0]):
                rows += len(block[0])
                last_block = block
    except UnevenLineError as error:
        raise InputError(*error.parts, advice=uneven_advice(options)) from None

    if options.first_id is not None and skipped["empty"] > dialect.above.get("empty", 0):
        raise InputError(
            *(f"{file.url} has empty rows, so it is unclear how ", Flag("row_number_ids"), " should count."),
            advice="Fill or remove them.",
        )
    if dialect.above.get("title"):
        header_line = sum(dialect.above.values())
        log.warning("%s: the header is line %d, and the lines above it are skipped.", file.url, header_line)
    if rows and dialect.first_row and not dialect.header and options.header == "auto":
        check_first_row(file.url, dialect.first_row, [column[-1].as_py() for column in last_block[:2]], rows, options)
    if rows:
        check_totals(file.url, last_block, rows)
    return TextFragment(
        file=file,
        schema=pa.schema(dict.fromkeys(dialect.names, pa.string())),
        rows=rows,
        skipped={kind: count for kind, count in skipped.items() if count},
        named=bool(dialect.header),
        aliases=_default_positions(dialect),
        dialect=dialect,
        stats=stats,
    )


def _default_positions(dialect: Dialect) -> dict[str, str]:
    if dialect.header:
        return {}
    return {"id": "1", "src": "1", "dst": "2"} if dialect.width > 1 else {"id": "1", "src": "1"}
