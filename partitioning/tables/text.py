"""A CSV, TSV or blank-separated file as one piece, read by Arrow: once to count and type it, and once by a task."""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from fsspec.compression import compr
from fsspec.utils import infer_compression
from pyarrow import csv

from partitioning.errors import InputError
from partitioning.storage import filesystem, is_store_fault
from partitioning.tables.cells import Contents, convert
from partitioning.tables.dialect import BLANKS, COMMENT, Dialect, find_dialect
from partitioning.tables.files import TableFile
from partitioning.tables.pieces import Piece, Wanted

_HEAD_BYTES, _BLOCK_BYTES = 4 << 20, 8 << 20
_NOT_TEXT = "is neither Parquet nor UTF-8 text. Export it as Parquet, or as CSV in UTF-8, gzipped as .gz or not."


@dataclass(frozen=True, kw_only=True)
class TextPiece(Piece):
    dialect: Dialect
    contents: dict[str, Contents]

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        for cells in _blocks(self.file.url, self.dialect):
            typed = {name: convert(cells[name], self.schema.field(name).type) for name in names if name in cells}
            for start in range(0, count := len(next(iter(cells.values()))), rows):
                yield min(rows, count - start), {name: column.slice(start, rows) for name, column in typed.items()}


def text_pieces(file: TableFile, wanted: Wanted) -> list[Piece]:
    """Every column is a string until the table has seen the contents of all its files."""
    with _opened(file.url) as stream:
        head = stream.read(_HEAD_BYTES)
    if b"\0" in head:
        raise InputError(f"{file.url} {_NOT_TEXT}")
    head = head if len(head) < _HEAD_BYTES else head[: max(head.rfind(b"\n"), head.rfind(b"\r"))]
    dialect = find_dialect(file.url, head.decode("utf-8-sig", "replace"), wanted)
    if not dialect:
        return []
    contents, rows = dict.fromkeys(dialect.names, Contents()), 0
    for cells in _blocks(file.url, dialect):
        contents = {name: contents[name].of(column) for name, column in cells.items()}
        rows += len(cells[dialect.names[0]])
    aliases = {} if dialect.header else {"id": "1", "src": "1"} | ({"dst": "2"} if dialect.width > 1 else {})
    schema = pa.schema(dict.fromkeys(dialect.names, pa.string()))
    return [TextPiece(file=file, schema=schema, rows=rows, aliases=aliases, dialect=dialect, contents=contents)]


@contextlib.contextmanager
def _opened(url: str) -> Iterator[Any]:
    fs, path = filesystem(url)
    try:
        with fs.open(path, "rb") as raw:
            yield compr[infer_compression(path)](raw, mode="rb")
    except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
        if is_store_fault(error):
            raise
        if "UTF8" in str(error):
            raise InputError(f"{url} {_NOT_TEXT}") from None
        raise InputError(
            f"{url} is cut off, damaged or uneven ({str(error)[:300]}). Mend it, or write it again."
        ) from None


def _blocks(url: str, dialect: Dialect) -> Iterator[dict[str, pa.Array]]:
    """The rows of data, as trimmed strings. An empty cell is null."""
    by_blanks = dialect.separator == BLANKS
    names = ["line"] if by_blanks else dialect.names
    reading = csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, skip_rows=dialect.skipped, column_names=names)
    parsing = csv.ParseOptions(
        delimiter="\x1f" if by_blanks else dialect.separator,
        quote_char=not by_blanks and '"',
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;|")[:1] not in ("", "#", "%") else "skip",
    )
    with _opened(url) as stream:
        try:
            reader = csv.open_csv(
                stream, reading, parsing, csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
            )
        except pa.ArrowInvalid as error:
            if "Empty CSV file" in str(error) or "Could not skip initial" in str(error):  # a header, and no more
                return
            raise
        for batch in reader:
            columns = [pc.ascii_trim_whitespace(column) for column in batch.columns]
            # Arrow lets a quotation mark that is never closed take the rest of the file as the last cell.
            if len(batch) and batch.columns[-1][-1].as_py().endswith("\n"):
                raise pa.ArrowInvalid(f"a quotation mark before {columns[-1][-1].as_py()[:40]!r} is never closed")
            yield _data(_split(columns[0], dialect.width) if by_blanks else columns, dialect)


def _split(lines: pa.Array, width: int) -> list[pa.Array]:
    cells = pc.ascii_split_whitespace(lines)
    even = pc.equal(pc.list_value_length(cells), width)
    uneven = lines.filter(pc.invert(even))
    if len(uneven := uneven.filter(pc.match_substring_regex(uneven, r"^[^#%]"))):
        raise pa.ArrowInvalid(f"expected {width} columns: {uneven[0].as_py()}")
    return [pc.list_element(cells.filter(even), at) for at in range(width)]


def _data(columns: list[pa.Array], dialect: Dialect) -> dict[str, pa.Array]:
    """Without comments, empty rows, and the header where joining files has repeated it."""
    empty = [pc.equal(pc.binary_length(column), 0) for column in columns]
    drop = pc.or_(pc.match_substring_regex(columns[0], COMMENT), functools.reduce(pc.and_, empty))
    if dialect.header and dialect.width > 1:
        repeats = (pc.equal(column, name) for column, name in zip(columns, dialect.header[:8], strict=False))
        drop = pc.or_(drop, functools.reduce(pc.and_, repeats))
    columns = [
        pc.if_else(no, None, column) if no.true_count else column for no, column in zip(empty, columns, strict=True)
    ]
    kept = [column.filter(pc.invert(drop)) for column in columns] if drop.true_count else columns
    return dict(zip(dialect.names, kept, strict=True))
