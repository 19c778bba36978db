"""A table: the pieces of its files, with one type for each column that text leaves open."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from partitioning.errors import InputError
from partitioning.progress import log
from partitioning.storage import Folder
from partitioning.tables.cells import Contents
from partitioning.tables.dialect import Dialect
from partitioning.tables.files import TableFile
from partitioning.tables.parquet import parquet_pieces
from partitioning.tables.pieces import Piece, Wanted
from partitioning.tables.text import TextPiece, read_dialect, text_piece
from partitioning.tables.types import is_text, plain

_SAMPLED_ROWS = 1 << 16
T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    url: str
    pieces: list[Piece]  # those that have rows, or one without if there is none
    contents: dict[str, Contents]  # of the columns that came as text, by their names in lower case
    skipped: dict[str, int]  # the files' other rows, by why they are not read

    @classmethod
    def open(cls, url: str, files: list[TableFile], wanted: Wanted, pinned: dict[str, str] | None = None) -> "Table":
        """`pinned` has the names that positions stood for in an earlier table. Else the first file says."""
        if wanted.first_id is not None:
            if files[0].overlay or len({file.hive for file in files}) > 1:
                raise InputError(
                    f"{url} is a Delta, Iceberg or partitioned table, whose rows have no order for --row-number-ids to "
                    "count in. Give it an id column."
                )
            files = sorted(files, key=lambda file: natural_order(file.url))
        if not (pieces := _pieces(files, wanted)):
            raise InputError(f"{url} is empty: it has neither a header nor a row.")
        by_file = {piece.file: piece for piece in pieces}
        if empty := [file.url for file in files if file not in by_file]:
            log.warning("%d of the %d files of %s are empty, such as %s.", len(empty), len(files), url, empty[0])
        skipped = sum((Counter(piece.skipped) for piece in by_file.values()), Counter[str]())
        pieces = [piece for piece in pieces if piece.rows] or pieces[:1]
        contents, pinned = _contents(pieces), _names_of_positions(pieces[0], wanted) | (pinned or {})
        typed = {piece.file: _typed(replace(piece, pinned=pinned), contents, wanted) for piece in pieces}
        pieces = [replace(piece, schema=typed[piece.file], pinned=pinned) for piece in pieces]
        return cls(url, _numbered(pieces, wanted), contents, dict(skipped))

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def contents_of(self, name: str) -> Contents:
        """Those of a column of text. For Parquet, they are of its first rows."""
        there = self.pieces[0].find(name) or ""
        if (
            there.casefold() in self.contents
            or not there
            or not is_text(plain(self.pieces[0].schema.field(there).type))
        ):
            return self.contents.get(there.casefold(), Contents())
        return Contents().of(self.head([name], _SAMPLED_ROWS)[name].cast(pa.string()))

    def head(self, names: list[str], rows: int) -> dict[str, pa.Array]:
        """Up to so many of the first file's first rows."""
        batches = (batch.columns for batch in self.pieces[0].batches(names, rows))
        return next((columns for columns in batches if len(columns[names[0]])), {name: pa.nulls(0) for name in names})

    def tasks(self, rows: int) -> list[list[Piece]]:
        """The pieces in lots of about `rows` rows."""
        lots: list[list[Piece]] = []
        filled = rows
        for piece in self.pieces:
            if not lots or filled + piece.rows > rows:
                lots.append([piece])
                filled = 0
            elif both := lots[-1][-1].joined(piece):
                lots[-1][-1] = both
            else:
                lots[-1].append(piece)
            filled += piece.rows
        return lots


def _is_parquet(file: TableFile) -> bool:
    return file.url.lower().endswith(".parquet") or (file.size > 4 and Folder(file.url).read("", 0, 4) == b"PAR1")


def natural_order(name: str) -> str:
    """A key by which part-2 comes before part-10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name.casefold())


def _pieces(files: list[TableFile], wanted: Wanted) -> list[Piece]:
    def each(function: Callable[[TableFile], T], threads: int = 16) -> list[T]:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(functools.partial(_unless_changed, function), files))

    kinds = {
        is_parquet: file for is_parquet, file in zip(each(_is_parquet), files, strict=True) if file.size or is_parquet
    }
    if len(kinds) > 1:
        raise InputError(f"{kinds[False].url} is not Parquet, as {kinds[True].url} is. Move it, or give a glob.")
    if True in kinds:
        found = each(lambda file: parquet_pieces(file, wanted) if file.size or _is_parquet(file) else [])
        return [piece for of_file in found for piece in of_file]
    dialects = _sharing_a_header(dict(zip(files, each(lambda file: read_dialect(file, wanted)), strict=True)))
    pieces = each(lambda file: text_piece(file, dialect, wanted) if (dialect := dialects[file]) else None, threads=4)
    return [piece for piece in pieces if piece]


def _unless_changed(function: Callable[[TableFile], T], file: TableFile) -> T:
    try:
        return function(file)
    except InputError:
        file.check_unchanged()
        raise


def _sharing_a_header(dialects: dict[TableFile, Dialect | None]) -> dict[TableFile, Dialect | None]:
    """A table that was cut into files may have its header in only one of them."""
    headers = {dialect.header: file for file, dialect in dialects.items() if dialect and dialect.header}
    shared = dict(dialects)
    for file, dialect in dialects.items() if headers else ():
        if dialect and not dialect.header:
            header, *others = headers
            if others or len(header) != dialect.width:
                raise InputError(
                    f"{file.url} has no header, and cannot take that of {headers[header].url}. Give all files of the "
                    "table a header, or the same columns."
                )
            shared[file] = replace(dialect, header=header, doubt=None)
    return shared


def _names_of_positions(piece: Piece, wanted: Wanted) -> dict[str, str]:
    found = {name: piece.find(name) for name in wanted.names if name.isdecimal() and piece.named}
    return {position: name for position, name in sorted(found.items()) if name and not name.isdecimal()}


def _numbered(pieces: list[Piece], wanted: Wanted) -> list[Piece]:
    """With a column of row numbers as the ids, if those are wanted."""
    if (first := wanted.first_id) is None:
        return pieces
    numbered, name = [], wanted.keys[0]
    for piece in pieces:
        if name.casefold() in (column.casefold() for column in piece.schema.names):
            raise InputError(f"{piece.file.url} has a column '{name}'. Leave out --row-number-ids, or rename it.")
        kept = [field for field in piece.schema if not piece.counted or field.name != piece.counted[0]]
        schema = pa.schema([*kept, pa.field(name, pa.int64())])
        numbered.append(replace(piece, schema=schema, counted=(name, first - piece.first_row, 1)))
        first += piece.rows
    return numbered


def _contents(pieces: list[Piece]) -> dict[str, Contents]:
    contents: dict[str, Contents] = {}
    for piece in pieces:
        of_folders = {name: Contents().of(pa.array([value], pa.string())) for name, value in _hive(piece).items()}
        for name, more in (of_folders | (piece.contents if isinstance(piece, TextPiece) else {})).items():
            contents[name.casefold()] = contents.get(name.casefold(), Contents()) + more
    return contents


def _hive(piece: Piece) -> dict[str, str | None]:
    stored = {name.casefold() for name in piece.schema.names} if piece.file.hive else set()
    return {name: value for name, value in piece.file.hive if name.casefold() not in stored}


def _typed(piece: Piece, contents: dict[str, Contents], wanted: Wanted) -> pa.Schema:
    verbatim = {piece.find(name) or name for name in (*wanted.keys * (wanted.first_id is None), *wanted.verbatim)}
    label = piece.find(wanted.label) or wanted.label
    as_text = [*(piece.schema.names if isinstance(piece, TextPiece) else []), *_hive(piece)]
    fields = [pa.field(name, contents[name.casefold()].type(name in verbatim, name == label)) for name in as_text]
    return pa.schema([*([] if isinstance(piece, TextPiece) else piece.schema), *fields])
