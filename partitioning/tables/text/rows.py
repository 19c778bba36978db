"""Streams the rows of a text file whose layout is known."""

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from fsspec.compression import compr
from fsspec.utils import infer_compression

from partitioning.io import InputError, filesystem
from partitioning.io.storage import is_store_fault
from partitioning.tables.text.dialect import BLANKS, COMMENT, WHOLE_LINE, Dialect, has_quotes, kind_of_line

NOT_TEXT = "is neither Parquet nor UTF-8 text. Export it as Parquet, or as CSV in UTF-8, gzipped as .gz or not."
_BLOCK_BYTES = 8 << 20
_EMPTY = pa.scalar("")


class UnevenLineError(InputError):
    """A line has more or fewer columns than the table."""


@contextlib.contextmanager
def opened(url: str) -> Iterator[Any]:
    """Opens a file, decompressed, and turns what goes wrong in reading its bytes into an input error."""
    fs, path = filesystem(url)
    name = urlsplit(url).path if url.lower().startswith(("http://", "https://")) else path
    try:
        with fs.open(path, "rb") as raw:
            yield compr[infer_compression(name)](raw, mode="rb")
    except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
        if is_store_fault(error):
            raise
        if "UTF8" in str(error):
            raise InputError(f"{url} {NOT_TEXT}") from None
        raise InputError(f"{url} is cut off or damaged ({str(error)[:300]}). Write it again.") from None


def read_rows(
    url: str, dialect: Dialect, skipped: Counter[str], only: list[str] | None = None
) -> Iterator[dict[str, pa.Array]]:
    """Yields the rows of data, a block at a time, as trimmed strings by column. An empty cell is null.

    Args:
        skipped: Counts all other lines below the header, by their kind.
        only: The columns that are needed, if the file is known to have no such lines.
    """
    names = dialect.names
    only = only if len(dialect.separator) == 1 else None
    for columns in _parsed(url, dialect, skipped, only):
        if not only and has_quotes(dialect.separator, dialect.quoting):
            _refuse_blank_before_quote(url, columns)
        columns = [pc.ascii_trim_whitespace(column) for column in columns]
        if not only:
            columns = _without_other_lines(columns, dialect, skipped)
        yield dict(zip(only or names, map(_null_if_empty, columns), strict=True))


def _parsed(url: str, dialect: Dialect, skipped: Counter[str], only: list[str] | None) -> Iterator[list[pa.Array]]:
    """Yields blocks of columns. Arrow splits lines at one character, and `_split` at blanks or at several."""
    uneven_lines = []

    def pass_over(line: str) -> str:
        """Counts a line that lacks the table's columns, and answers as Arrow asks: "skip" or "error"."""
        kind = kind_of_line(line)
        if kind == "title":
            uneven_lines.append(line)
            return "error"
        skipped[kind] += 1
        return "skip"

    arrow_splits = len(dialect.separator) == 1
    names = dialect.names if arrow_splits else ["line"]
    reading = pa.csv.ReadOptions(
        use_threads=False, block_size=_BLOCK_BYTES, skip_rows=sum(dialect.above.values()), column_names=names
    )
    parsing = pa.csv.ParseOptions(
        delimiter=dialect.separator if arrow_splits else WHOLE_LINE,
        quote_char='"' if has_quotes(dialect.separator, dialect.quoting) else False,
        escape_char="\\" if dialect.quoting == "backslash" else False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=lambda row: pass_over(row.text),
    )
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=only)
    with opened(url) as stream:
        try:
            for batch in pa.csv.open_csv(stream, reading, parsing, as_text):
                columns, other_lines = (batch.columns, []) if arrow_splits else _split(batch["line"], dialect)
                if "error" in map(pass_over, other_lines):
                    break
                yield columns
        except pa.ArrowInvalid as error:
            has_only_a_header = "Empty CSV file" in str(error) or "Could not skip initial" in str(error)
            if not uneven_lines and not has_only_a_header:
                raise
    if uneven_lines:
        raise UnevenLineError(
            f"{url}: the line {uneven_lines[0][:200]!r} does not have the table's {dialect.width} columns. Fix it, or "
            "if the file is cut off, write it again."
        )


def _split(lines: pa.Array, dialect: Dialect) -> tuple[list[pa.Array], list[str]]:
    """Returns the columns of the lines that have as many as the table, and the other lines."""
    lines = pc.ascii_trim_whitespace(lines)
    cells = pc.split_pattern(lines, dialect.separator) if dialect.separator else pc.ascii_split_whitespace(lines)
    is_row = pc.equal(pc.list_value_length(cells), dialect.width)
    if dialect.separator == BLANKS:
        is_row = pc.and_not(is_row, _is_comment(lines))
    cells = cells.filter(is_row)
    columns = [pc.list_element(cells, column) for column in range(dialect.width)]
    return columns, lines.filter(pc.invert(is_row)).to_pylist()


def _is_comment(cells: pa.Array) -> pa.Array:
    has_sign = pc.or_(pc.starts_with(cells, "#"), pc.starts_with(cells, "%"))  # faster than the pattern
    return pc.match_substring_regex(cells, COMMENT) if has_sign.true_count else has_sign


def _refuse_blank_before_quote(url: str, columns: list[pa.Array]) -> None:
    for column in columns:
        starts_blank = pc.or_(pc.starts_with(column, " "), pc.starts_with(column, "\t"))  # faster than the pattern
        found = column.filter(starts_blank)
        found = found.filter(pc.match_substring_regex(found, r'^\s+"'))
        if len(found):
            raise InputError(
                f"{url} has a blank before a quotation mark, as in {found[0].as_py()[:40]!r}. In CSV, such a mark "
                "starts no quoted cell. Remove the blanks after the separators."
            )


def _null_if_empty(cells: pa.Array) -> pa.Array:
    is_empty = pc.equal(cells, _EMPTY)
    return pc.if_else(is_empty, None, cells) if is_empty.true_count else cells


def _without_other_lines(columns: list[pa.Array], dialect: Dialect, skipped: Counter[str]) -> list[pa.Array]:
    """Drops and counts comments, empty rows, and the header where joining files has repeated it."""
    masks = {"empty": _in_all_columns(pc.equal(column, _EMPTY) for column in columns)}
    masks["comment"] = _is_comment(columns[0])
    if dialect.not_comments:
        masks["comment"] = pc.and_not(masks["comment"], pc.is_in(columns[0], pa.array(dialect.not_comments)))
    if dialect.header and dialect.width > 1:
        masks["header"] = _in_all_columns(map(_is_name, columns, dialect.header[:8]))
    skipped.update({kind: mask.true_count for kind, mask in masks.items()})
    is_data = pc.invert(functools.reduce(pc.or_, masks.values()))
    return [column.filter(is_data) for column in columns] if is_data.false_count else columns


def _is_name(cells: pa.Array, name: str) -> pa.Array:
    """Returns which cells are a column's name, in any usual letter case, or after a file's byte order mark."""
    spellings = [name, name.lower(), name.upper(), name.title(), f"\ufeff{name}", f'\ufeff"{name}"']
    return pc.is_in(cells, pa.array(spellings))


def _in_all_columns(masks: Iterator[pa.Array]) -> pa.Array:
    """Returns where all masks are true. In most blocks the first is true nowhere, and the others are never made."""
    first = next(masks)
    return functools.reduce(pc.and_, masks, first) if first.true_count else first
