"""A table: the pieces of its files, with one type for each column that text leaves open."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa

from partitioning.errors import InputError
from partitioning.storage import Folder
from partitioning.tables.cells import Contents
from partitioning.tables.files import TableFile
from partitioning.tables.parquet import parquet_pieces
from partitioning.tables.pieces import Piece, Wanted
from partitioning.tables.text import TextPiece, text_pieces


@dataclass(frozen=True)
class Table:
    url: str
    pieces: list[Piece]  # those that have rows, or one without if there is none
    contents: dict[str, Contents]  # of the columns that came as text, by their names in lower case

    @classmethod
    def open(cls, url: str, files: list[TableFile], wanted: Wanted) -> "Table":
        with ThreadPoolExecutor(16) as pool:
            parquet = list(pool.map(_is_parquet, files))
            if (
                len(kinds := {is_parquet: file for is_parquet, file in zip(parquet, files, strict=True) if file.size})
                > 1
            ):
                raise InputError(
                    f"{kinds[False].url} is not Parquet, as {kinds[True].url} is. Move it, or give a glob."
                )
        with ThreadPoolExecutor(16 if any(parquet) else 4) as pool:
            found = pool.map(lambda file, is_parquet: _pieces(file, is_parquet, wanted), files, parquet)
            pieces = [piece for of_file in found for piece in of_file]
        if not pieces:
            raise InputError(f"{url} is empty: it has neither a header nor a row.")
        pieces = [piece for piece in pieces if piece.rows] or pieces[:1]
        contents = _contents(pieces)
        by_file = {piece.file: piece for piece in pieces}
        typed = {file: _typed(piece, contents, wanted) for file, piece in by_file.items()}
        return cls(url, [replace(piece, schema=typed[piece.file]) for piece in pieces], contents)

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def contents_of(self, name: str) -> Contents:
        return self.contents.get((self.pieces[0].find(name) or "").casefold(), Contents())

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


def _pieces(file: TableFile, is_parquet: bool, wanted: Wanted) -> list[Piece]:
    try:
        return (parquet_pieces if is_parquet else text_pieces)(file, wanted)
    except InputError:
        file.check_unchanged()
        raise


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
    verbatim = {piece.find(name) or name for name in (*wanted.keys, *wanted.verbatim)}
    as_text = [*(piece.schema.names if isinstance(piece, TextPiece) else []), *_hive(piece)]
    fields = [pa.field(name, contents[name.casefold()].type(name in verbatim)) for name in as_text]
    return pa.schema([*([] if isinstance(piece, TextPiece) else piece.schema), *fields])
