"""Reads a --schema file, which has either `nodes` and `edges`, or `tables` and perhaps `questions`."""

from partitioning.io import InputError, TableSettings
from partitioning.io.errors import suggestion
from partitioning.io.storage import absolute
from partitioning.schema.as_graph import schema_of
from partitioning.schema.database import Database
from partitioning.schema.schema import EXAMPLE, Schema

_SECTIONS = ["nodes", "edges", "tables", "questions"]


def read_schema(url: str, flags: TableSettings) -> Schema:
    """Where an entry lacks a key, the flag of that name counts."""
    from partitioning.io.yaml_files import read_yaml  # a run from flags needs no YAML

    url = absolute(url)
    content = read_yaml(url, "--schema", EXAMPLE)
    for key in content.keys() - _SECTIONS:
        advice = suggestion(str(key), _SECTIONS, "It has nodes and edges, or tables and questions.")
        raise InputError(f"{url}: '{key}' is not a key of a schema. {advice}")
    if "tables" not in content and "questions" not in content:
        return Schema.from_content(url, content, flags)
    if "nodes" in content or "edges" in content:
        raise InputError(
            f"{url}: `tables` and `questions` stand in place of `nodes` and `edges`. Keep one of the pairs."
        )
    return schema_of(Database.of(url, content, flags))


def database_of(schema: Schema, url: object) -> Database:
    """Refuses a schema that cannot have questions."""
    if not schema.database:
        raise InputError(f"A question needs a schema with `tables` and `questions`, and {url} has `nodes` and `edges`.")
    return schema.database
