"""The JSON bodies of requests, with their limits, and how one becomes a `Request`."""

from typing import Any

import pyarrow as pa
import pydantic

from partitioning.construct.frames import frame_label
from partitioning.construct.linked_rows import table_names
from partitioning.formats.manifest import TableSchema
from partitioning.formats.types import known_name
from partitioning.io import InputError, listed
from pipeline.serving.request import Request

MAX_IDS = 1000
MAX_LISTED_IDS = 100
MAX_EXPLAINED_IDS = 10
MAX_ROWS = 10_000
MAX_K = 1000


class Body(pydantic.BaseModel, extra="forbid", strict=True):
    """Asks for embeddings and predictions."""

    ids: list[Any] | None = pydantic.Field(
        None,
        max_length=MAX_IDS,
        description="The nodes, or for labels on edges [source, destination] pairs. By default those in `nodes`.",
    )
    type: str | None = pydantic.Field(
        None, description="Their node type. By default the one that gets predictions, or recommendations."
    )
    nodes: Any = pydantic.Field(None, description="New or changed rows of nodes: a list, or lists by node type.")
    edges: Any = pydantic.Field(None, description="New rows of edges: a list, or lists by relation.")
    at: Any = pydantic.Field(None, description="The time at which you ask. By default it is now.")

    def as_request(self, schema: TableSchema, most_ids: int) -> Request:
        node_names, edge_names = table_names(schema)
        nodes = _rows_by_name(self.nodes, node_names, edge_names, "nodes")
        edges = _rows_by_name(self.edges, edge_names, node_names, "edges")
        num_rows = sum(map(len, [*nodes.values(), *edges.values()]))
        if num_rows > MAX_ROWS:
            raise InputError(f"`nodes` and `edges` have {num_rows:,} rows, and the limit is {MAX_ROWS:,}.")
        if self.ids is None and sum(map(len, nodes.values())) > most_ids:
            raise InputError(f"`nodes` has more than {most_ids:,} rows, so say in `ids` which of them to answer for.")
        return Request(
            ids=self.ids,
            node_type=self.type,
            nodes={name: _table(rows, frame_label(schema, "nodes", name)) for name, rows in nodes.items()},
            edges={name: _table(rows, frame_label(schema, "edges", name)) for name, rows in edges.items()},
            at=self.at,
        )


class ListBody(Body):
    """Asks for a list for each id."""

    ids: list[Any] | None = pydantic.Field(None, max_length=MAX_LISTED_IDS, description="The nodes.")
    k: int = pydantic.Field(10, ge=1, le=MAX_K, description="The length of each list.")


class ExplainBody(ListBody):
    """Asks for the reasons of each prediction."""

    ids: list[Any] | None = pydantic.Field(None, max_length=MAX_EXPLAINED_IDS, description="The nodes, or pairs.")


def parse(kind: type[Body], data: bytes) -> Any:
    """Returns a body of some kind, or refuses it in words that name the field."""
    try:
        return kind.model_validate_json(data)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        if not first["loc"]:
            raise InputError(f'The body must be a JSON object, such as {{"ids": [17]}}. {first["msg"]}.') from None
        field = str(first["loc"][0])[:100]
        if first["type"] == "extra_forbidden":
            raise InputError(f"`{field}` is not a field. The fields are: {', '.join(kind.model_fields)}.") from None
        raise InputError(f"`{field}`: {first['msg']}.") from None


def _rows_by_name(given: Any, known: list[str], others: list[str], field: str) -> dict[str, list[Any]]:
    if given in (None, [], {}):
        return {}
    if isinstance(given, list) and len(known) == 1:
        return {known[0]: given}
    if not isinstance(given, dict) or not all(isinstance(rows, list) for rows in given.values()):
        expected = "a list of rows" if len(known) == 1 else f"an object with a list of rows for some of {listed(known)}"
        raise InputError(f"`{field}` must be {expected}.")
    misplaced = given.keys() & (set(others) - set(known))
    if misplaced:
        other_field = "nodes" if field == "edges" else "edges"
        raise InputError(f"`{field}` has '{min(misplaced)}', whose rows belong in `{other_field}`.")
    return {known_name(name, known, f"`{field}`", "the graph"): rows for name, rows in given.items() if rows}


def _table(rows: list[Any], field: str) -> pa.Table:
    """Every row must have the same keys, since a misspelt one would otherwise be a missing value."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not row:
            raise InputError(f"{field}, row {number}: it must be an object, with a value for each column.")
        if row.keys() != rows[0].keys():
            column = min(row.keys() ^ rows[0].keys())
            raise InputError(
                f"{field}: only one of rows 1 and {number} has the column '{column}'. Give all rows the same columns, "
                "with null for a missing value."
            )
    return pa.table(
        {column: _column([row[column] for row in rows], f"{field}: column '{column}'") for column in rows[0]}
    )


def _column(values: list[Any], where: str) -> pa.Array:
    """Values of several types become text, as they would in a CSV file."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        if any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{where} must have lists of one type of value in all rows, or in none.") from None
        return pa.array([None if value is None else str(value) for value in values], pa.string())
