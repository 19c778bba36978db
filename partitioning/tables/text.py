"""Reads a CSV, TSV or blank-separated file with Arrow: once to count and type it, and once more in a task."""

import collections
import contextlib
import functools
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from csv import Error as CsvError
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.compression import compr
from fsspec.utils import infer_compression
from pyarrow import csv

from partitioning.io import InputError, filesystem, log
from partitioning.io.storage import is_store_fault
from partitioning.tables.cells import TOTALS, CellStats, convert, converted_if_possible
from partitioning.tables.dialect import COMMENT, NUMBER, WHOLE_LINE, Dialect, csv_reader, find_dialect, uneven_advice
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import Fragment, ReadOptions, named_positions

_HEAD_BYTES, _BLOCK_BYTES = 4 << 20, 8 << 20
_CHANCE_SUM_ROWS = 10  # in a table of no more, the last number may be the sum of the others by chance
_EMPTY = pa.scalar("")
_NOT_TEXT = "is neither Parquet nor UTF-8 text. Export it as Parquet, or as CSV in UTF-8, gzipped as .gz or not."
_QUOTING = (
    "If quotation marks are ordinary characters there, as in most TSV, give --quoting none. If a backslash escapes "
    "them, as Spark writes, give --quoting backslash."
)


@dataclass(frozen=True, kw_only=True)
class TextFragment(Fragment):
    """One whole text file."""

    dialect: Dialect
    stats: dict[str, CellStats]

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        wanted = [name for name in names if name in self.dialect.names] or self.dialect.names[:1]
        all_are_data = self.skipped == dict(+collections.Counter(self.dialect.above))
        for cells in _blocks(self.file.url, self.dialect, collections.Counter(), only=wanted if all_are_data else None):
            typed = {name: convert(cells[name], self.schema.field(name).type) for name in names if name in cells}
            for start in range(0, count := len(next(iter(cells.values()))), rows):
                yield min(rows, count - start), {name: column.slice(start, rows) for name, column in typed.items()}


def read_dialect(file: TableFile, options: ReadOptions) -> Dialect | None:
    """Finds a file's layout from its first megabytes. Returns None if it has no rows."""
    with _opened(file.url) as stream:
        head = stream.read(_HEAD_BYTES)
    if b"\0" in head:
        raise InputError(f"{file.url} {_NOT_TEXT}")
    head = head if len(head) < _HEAD_BYTES else head[: max(head.rfind(b"\n"), head.rfind(b"\r"))]
    if head.startswith(b"%%MatrixMarket"):
        return _matrix_market(file.url, head.decode("utf-8", "replace"))
    return find_dialect(file.url, head.decode("utf-8-sig", "replace"), options)


def _matrix_market(url: str, head: str) -> Dialect:
    """Returns the layout of a Matrix Market file: comments, a line of sizes, and then an entry on each line."""
    lines = [line.split() for line in head.splitlines()]
    at = next((at for at, cells in enumerate(lines) if cells and not cells[0].startswith("%")), 0)
    if "coordinate" not in lines[0] or len(lines[at]) != 3 or lines[at][0] != lines[at][1]:
        raise InputError(
            f"{url} is a Matrix Market file whose matrix is dense or not square (its size line is {lines[at]}). Write "
            "it as an edge list, with different ids for rows and columns."
        )
    width = {"pattern": 2, "complex": 4}.get("".join(lines[0][3:4]), 3)
    return Dialect("", "none", width, None, {"comment": at, "header": 1})


def text_fragment(file: TableFile, dialect: Dialect, options: ReadOptions) -> TextFragment:
    """Reads a whole file, to count its rows and gather its statistics.

    Its columns stay text until `Table` types them.
    """
    if dialect.doubt:
        raise InputError(dialect.doubt)
    _check_quotes(file.url, dialect)
    stats, skipped = dict.fromkeys(dialect.names, CellStats()), collections.Counter(dialect.above)
    rows, last = 0, list[str | None]()
    named = (*options.id_columns, *options.verbatim, *options.categories, options.label, "1", "2")
    positions = named_positions(dialect.names, named)
    spelt = {name for at, name in enumerate(dialect.names, 1) if at in positions}
    cells: dict[str, pa.Array] = {}
    for cells in _blocks(file.url, dialect, skipped, uneven_advice(options)):
        stats = {name: stats[name].of(column, name in spelt) for name, column in cells.items()}
        if count := len(cells[dialect.names[0]]):
            rows, last = rows + count, [column[-1].as_py() for column in cells.values()]
    if options.first_id is not None and skipped["empty"] > dialect.above.get("empty", 0):
        raise InputError(f"{file.url} has empty rows, so it is unclear which number a row has. Fill or remove them.")
    _check_first_rows(file.url, dialect, options, rows, last)
    if rows:
        _check_totals(file.url, cells, rows, last)
    aliases = {} if dialect.header else {"id": "1", "src": "1"} | ({"dst": "2"} if dialect.width > 1 else {})
    return TextFragment(
        file=file,
        schema=pa.schema(dict.fromkeys(dialect.names, pa.string())),
        rows=rows,
        skipped=dict(+skipped),
        named=bool(dialect.header),
        aliases=aliases,
        dialect=dialect,
        stats=stats,
    )


def _check_first_rows(url: str, dialect: Dialect, options: ReadOptions, rows: int, last: list[str | None]) -> None:
    """Warns of, or refuses, a first line that seems not to be data: a title or a size line."""
    if dialect.above.get("title"):
        log.warning(
            "%s: the header is line %d, and what stands above it is passed over.", url, sum(dialect.above.values())
        )
    if dialect.header or options.header != "auto" or not (first := dialect.first):
        return
    sizes = [int(cell) for cell in (first[0], first[-1], *last[:2]) if cell and cell.isdecimal() and len(cell) < 20]
    if options.of_edges and rows > 10 and len(sizes) == 4 and sizes[1] == rows - 1 and sizes[0] >= max(sizes[2:]):
        raise InputError(
            f"{url}: the first line, {first}, seems to be a size line with the numbers of nodes and edges. Remove it, "
            "or if it is an edge, give --header no."
        )
    as_pandas = [cell for cell in first if cell] == [str(at) for at in range(sum(map(bool, first)))]  # its bare names
    if as_pandas or not any(map(NUMBER.fullmatch, first)):
        log.warning("%s is read as having no header, and %s as its first row. See --header.", url, first[:4])


def _check_totals(url: str, cells: dict[str, pa.Array], rows: int, last: list[str | None]) -> None:
    """Refuses a spreadsheet's last row of totals. `cells` are those of the file's last block."""
    is_named = any(
        cell and re.fullmatch(TOTALS, cell) and pc.equal(column, cell).true_count == 1
        for cell, column in zip(last[:2], cells.values(), strict=False)
    )
    is_whole_file = len(next(iter(cells.values()))) == rows  # a spreadsheet is one block
    has_sums = is_whole_file and rows > 4 and _ends_in_sums(cells)
    if (is_named and rows > 2) or (has_sums and rows > _CHANCE_SUM_ROWS):
        raise InputError(f"{url} ends in a row of totals, {last[:4]}. Remove it, or if it is data, move it further up.")
    if has_sums:
        log.warning("%s ends in a row of its columns' sums, which is read as any other. Remove it.", url)


def _ends_in_sums(cells: dict[str, pa.Array]) -> bool:
    """Returns whether the last row holds the sum of the rows above it in at least half of the numeric columns."""
    is_sum = []
    for column in cells.values():
        if (floats := converted_if_possible(column, pa.float64())) is not None:
            numbers = floats.fill_null(0).to_numpy()
            is_sum.append(np.count_nonzero(numbers) > 4 and np.isclose(numbers[:-1].sum(), numbers[-1], rtol=1e-4))
    return 2 * is_sum.count(True) >= len(is_sum) > 0


@contextlib.contextmanager
def _opened(url: str, advice: str = "") -> Iterator[Any]:
    """Opens a file, decompressed, and turns what goes wrong in reading its bytes into an input error."""
    fs, path = filesystem(url)
    try:
        with fs.open(path, "rb") as raw:
            name = urlsplit(url).path if url.lower().startswith(("http://", "https://")) else path
            yield compr[infer_compression(name)](raw, mode="rb")
    except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
        if is_store_fault(error):
            raise
        if "UTF8" in str(error):
            raise InputError(f"{url} {_NOT_TEXT}") from None
        advice *= "columns" in str(error)
        raise InputError(
            f"{url} is cut off, damaged or uneven ({str(error)[:300]}). Mend it, or write it again.{advice}"
        ) from None


def _check_quotes(url: str, dialect: Dialect) -> None:
    """Refuses a stray quotation mark with Python's strict reader. Arrow would read on, and lose rows or characters."""
    with _opened(url) as stream:
        if not _is_quoted(dialect) or not any(b'"' in block for block in iter(lambda: stream.read(_BLOCK_BYTES), b"")):
            return
    line = above = sum(dialect.above.values())
    separators = re.compile(re.escape(dialect.separator) + "(?! )")  # whereas prose has a blank after a comma
    with _opened(url) as stream:
        lines = itertools.islice(io.TextIOWrapper(stream, "utf-8-sig", "replace"), above, None)
        reader = csv_reader(lines, dialect.separator, dialect.quoting, strict=True)
        try:
            for cells in reader:
                last_line = above + reader.line_num
                for cell in cells if last_line > line + 1 and dialect.quoting == "auto" else ():
                    if 0 < len(re.findall("\n+", cell)) * (dialect.width - 1) == len(separators.findall(cell)):
                        raise InputError(
                            f"{url}: the quotation mark on line {line + 1} opens a cell that runs to line "
                            f"{last_line}, over what look like rows. {_QUOTING} If it is one cell, give "
                            "--quoting csv."
                        )
                line = last_line
        except CsvError:
            raise InputError(
                f"{url}: a quotation mark on line {line + 1} is never closed, or not at the end of its cell. {_QUOTING}"
            ) from None


def _is_quoted(dialect: Dialect) -> bool:
    return len(dialect.separator) == 1 and dialect.separator != WHOLE_LINE and dialect.quoting != "none"


def _blocks(
    url: str, dialect: Dialect, skipped: collections.Counter[str], advice: str = "", only: list[str] | None = None
) -> Iterator[dict[str, pa.Array]]:
    """Yields the rows of data as trimmed strings, with null for an empty cell.

    All other rows are counted in `skipped`. For a file that is known to have none, `only` may name the columns to read.
    """

    def uneven(text: str) -> str:
        if (start := text.strip(" \t,;|")[:1]) not in ("", "#", "%"):
            return "error"
        skipped["comment" if start else "empty"] += 1
        return "skip"

    by_arrow = len(dialect.separator) == 1
    names = dialect.names if by_arrow else ["line"]
    reading = csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, skip_rows=sum(dialect.above.values()), column_names=names
    )
    parsing = csv.ParseOptions(
        delimiter=dialect.separator if by_arrow else WHOLE_LINE,
        quote_char=_is_quoted(dialect) and '"',
        escape_char=dialect.quoting == "backslash" and "\\",
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=lambda row: uneven(row.text),
    )
    only = only if by_arrow else None
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=only)
    with _opened(url, advice) as stream:
        try:
            reader = csv.open_csv(stream, reading, parsing, as_text)
        except pa.ArrowInvalid as error:
            if "Empty CSV file" in str(error) or "Could not skip initial" in str(error):  # a header, and no more
                return
            raise
        for batch in reader:
            if only:
                yield {name: _null_if_empty(pc.ascii_trim_whitespace(batch[name])) for name in only}
                continue
            columns = batch.columns if by_arrow else _split(batch[0], dialect, uneven)
            if _is_quoted(dialect) and any(pc.any(pc.starts_with(column, ' "')).as_py() for column in columns):
                raise InputError(f"{url} has a blank before a quotation mark, which then quotes nothing. Remove those.")
            yield _data([pc.ascii_trim_whitespace(column) for column in columns], dialect, skipped)


def _split(lines: pa.Array, dialect: Dialect, uneven: Callable[[str], str]) -> list[pa.Array]:
    """Splits lines at a separator that Arrow's reader cannot take: a run of blanks, or several characters."""
    lines = pc.ascii_trim_whitespace(lines)
    cells = pc.split_pattern(lines, dialect.separator) if dialect.separator else pc.ascii_split_whitespace(lines)
    even = pc.equal(pc.list_value_length(cells), dialect.width)
    if not dialect.separator:
        even = pc.and_not(even, pc.match_substring_regex(lines, COMMENT))
    for line in lines.filter(pc.invert(even)).to_pylist():
        if uneven(line) == "error":
            raise pa.ArrowInvalid(f"expected {dialect.width} columns: {line}")
    return [pc.list_element(cells.filter(even), at) for at in range(dialect.width)]


def _null_if_empty(cells: pa.Array) -> pa.Array:
    empty = pc.equal(cells, _EMPTY)
    return pc.if_else(empty, None, cells) if empty.true_count else cells


def _data(columns: list[pa.Array], dialect: Dialect, skipped: collections.Counter[str]) -> dict[str, pa.Array]:
    """Drops comments, empty rows, and the header where joining files has repeated it."""
    empty = [pc.equal(column, _EMPTY) for column in columns]
    no_rows = {"empty": functools.reduce(pc.and_, empty), "comment": pc.match_substring_regex(columns[0], COMMENT)}
    if dialect.header and dialect.width > 1:
        spellings = (
            pa.array([name, name.lower(), name.upper(), name.title(), f"\ufeff{name}", f'\ufeff"{name}"'])
            for name in dialect.header[:8]
        )
        repeats = (pc.is_in(column, names) for column, names in zip(columns, spellings, strict=False))
        no_rows["header"] = functools.reduce(pc.and_, repeats)
    skipped.update({why: rows.true_count for why, rows in no_rows.items()})
    keep = pc.invert(functools.reduce(pc.or_, no_rows.values()))
    columns = [_null_if_empty(column) for column in columns]
    return dict(
        zip(dialect.names, [column.filter(keep) for column in columns] if keep.false_count else columns, strict=True)
    )
