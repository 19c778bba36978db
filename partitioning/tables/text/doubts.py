"""Recognises lines that would parse as rows and are none: headers, sizes, totals, and other ways to write a graph."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import Flag, InputError, log
from partitioning.tables.cells import MISSING, NUMBER, TOTALS, converted_if_possible
from partitioning.tables.fragments import ReadOptions

_HEADER_WORDS = re.compile(r"(src|dst|source|target|from|to|node|id|.+[_. ]id)[_ ]?\d?", re.IGNORECASE)
_ENOUGH_ROWS = 10  # for a pattern in them to be no accident
_ADJACENCY = "an adjacency list is not an edge list. Write one edge on each line"


def has_header(rows: list[list[str]], options: ReadOptions) -> bool | None:
    """Returns whether the first row is a header, when it does not name the id columns. None if nothing shows it."""
    if options.header != "auto":
        return options.header == "yes"
    first = rows[0]
    below = [row for row in rows if row != first]
    columns = [{row[position] for row in below} - {""} for position in range(len(first))]
    words = {
        position: cell
        for position, cell in enumerate(first)
        if cell and cell.casefold() not in MISSING and not NUMBER.fullmatch(cell)
    }
    if options.names.intersection(map(str.casefold, words.values())):
        return True
    if any(columns[position] and all(map(NUMBER.fullmatch, columns[position])) for position in words):
        return True
    second = below[0] if below else []
    if all(map(_HEADER_WORDS.fullmatch, first[:2])) and not any(map(_HEADER_WORDS.fullmatch, second)):
        return True
    recurs = any(word in column for word in words.values() for column in columns)
    if recurs or not below or any(map(NUMBER.fullmatch, first)) or _is_like(first[0], columns[0]):
        return False
    return None


def _is_like(cell: str, others: set[str]) -> bool:
    """Returns whether a cell looks like the `others`: an address, a code of their length, or alike but for digits."""
    if re.search("[/@]", cell) or (len(cell) >= 8 and {len(other) for other in others} == {len(cell)}):
        return True
    return re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in others}


def header_doubt(url: str, first_row: list[str], options: ReadOptions) -> InputError:
    flags = (Flag("src_column"), " and ", Flag("dst_column")) if options.of_edges else (Flag("id_column"),)
    return InputError(
        f"{url}: the first line, {first_row[:6]}, may be a header or a row. If it is a header, name its columns with ",
        *flags,
        *(". If it is a row, give ", Flag("header"), " no."),
    )


def uneven_advice(options: ReadOptions) -> str:
    return f"If a line has a node and all its neighbours: {_ADJACENCY}." if options.of_edges else ""


def _ends(src: int, dst: int) -> tuple[str | Flag, ...]:
    return Flag("src_column"), f" {src} ", Flag("dst_column"), f" {dst}."


def edge_list_doubt(url: str, rows: list[list[str]], options: ReadOptions) -> InputError | None:
    """Returns a refusal if an edge table without a header plainly does not have an edge from column 1 to column 2."""
    if not options.of_edges:
        return None
    columns = [set(column) for column in zip(*rows, strict=True)]
    if len(columns) == 1 or (len(columns) > 2 and columns[1] == {""}):
        between = re.search(r"[^\w.]+", rows[0][0]) if len(columns) == 1 else None
        example = f" {between[0]!r}." if between else ", which may have several characters."
        return InputError(f"{url} has no second column. If its separator is unusual, give ", Flag("separator"), example)
    if options.id_columns != ("src", "dst") or len(columns) < 3 or len(rows) < _ENOUGH_ROWS:
        return None
    share_of_sources = [len(column & columns[0]) / len(column) for column in columns]
    second_is_arrow = len(columns[1]) == 1 and not re.search(r"\w", rows[0][1])
    third_is_node = not share_of_sources[1] and share_of_sources[2] > 0.2 and not NUMBER.fullmatch(rows[-1][2])
    if second_is_arrow or third_is_node:
        return InputError(
            f"{url}: in rows such as {rows[0][:3]}, column 2 seems to be a relation and column 3 a node. Say where an "
            "edge starts and ends, as with ",
            *_ends(1, 3),
        )
    all_are_nodes = min(share_of_sources) > 0.5 and min(map(len, columns)) > len(rows) / 2
    if len(columns) > 3 and len(columns[0]) == len(rows) and all_are_nodes:
        return InputError(
            f"{url} seems to have a node and all its neighbours on a line, and {_ADJACENCY}, or if it has that, give ",
            *_ends(1, 2),
        )
    return None


def check_first_row(url: str, first: list[str], last: list[str | None], rows: int, options: ReadOptions) -> None:
    """Refuses a line of sizes at the top of a file without a header, and warns of a row that may be one."""
    numbers = [int(cell) for cell in (first[0], first[-1], *last[:2]) if cell and cell.isdecimal() and len(cell) < 20]
    if options.of_edges and rows > _ENOUGH_ROWS and len(numbers) == 4:
        nodes, edges, *last_ends = numbers
        if edges == rows - 1 and nodes >= max(last_ends):
            raise InputError(
                f"{url}: the first line, {first}, seems to be a size line with the numbers of nodes and edges.",
                *(" Remove it, or if it is an edge, give ", Flag("header"), " no."),
            )
    filled = [cell for cell in first if cell]
    is_pandas_header = filled == [str(position) for position in range(len(filled))]
    if is_pandas_header or not any(map(NUMBER.fullmatch, first)):
        log.warning("%s is read as having no header, and %s as its first row. See --header.", url, first[:4])


def check_totals(url: str, columns: list[pa.Array], rows: int) -> None:
    """Refuses a spreadsheet's last row of totals, given the `columns` of the last block of a file of `rows` rows."""
    last = [column[-1].as_py() for column in columns[:4]]
    says_total = any(
        cell and re.fullmatch(TOTALS, cell) and pc.equal(column, cell).true_count == 1
        for cell, column in zip(last[:2], columns, strict=False)
    )
    is_whole_file = len(columns[0]) == rows  # a spreadsheet is one block
    has_sums = is_whole_file and rows > 4 and _ends_in_sums(columns)
    if (says_total and rows > 2) or (has_sums and rows > _ENOUGH_ROWS):
        raise InputError(f"{url} ends in a row of totals, {last}. Remove it, or if it is data, move it further up.")
    if has_sums:
        log.warning("%s ends in a row of its columns' sums, which is read as an ordinary row. Remove it.", url)


def _ends_in_sums(columns: list[pa.Array]) -> bool:
    """Returns whether the last row holds the sum of the rows above it in at least half of the numeric columns."""
    is_sum = []
    for column in columns:
        floats = converted_if_possible(column, pa.float64())
        if floats is not None:
            numbers = floats.fill_null(0).to_numpy()
            is_sum.append(np.count_nonzero(numbers) > 4 and np.isclose(numbers[:-1].sum(), numbers[-1], rtol=1e-4))
    return 2 * is_sum.count(True) >= len(is_sum) > 0
