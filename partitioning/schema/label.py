"""Checks a question's `label` with DuckDB's parser. It must be one aggregate expression over the events."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from partitioning.io import InputError
from partitioning.schema.sql import Session, SqlError

MAX_LENGTH = 10_000
_EXAMPLE = "Write one aggregate, such as `count(*) = 0` or `sum(quantity * price)`."
_REFUSED = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a * outside of count(*)",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
    "LAMBDA": "a lambda",
}
_ZERO_OF_NOTHING = {"sum", "fsum", "sumkahan", "kahan_sum", "count_if", "countif"}
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}  # parsed as columns
Node = dict[str, Any]


@dataclass(frozen=True)
class Label:
    """A checked label.

    Attributes:
        sql: The expression as DuckDB prints it, so with no comment and nothing after it.
        columns: The columns that it reads, as it spells them.
        products: The columns of each multiplication in it.
    """

    sql: str
    columns: list[str]
    products: list[list[str]]

    @classmethod
    def parse(cls, session: Session, text: str, table: str, zero_of_nothing: bool) -> Self:
        """Reads the label about the events in `table`. With `zero_of_nothing`, a sum of no rows is 0 and not null."""
        if len(text) > MAX_LENGTH:
            raise InputError(f"The label has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. Shorten it.")
        try:
            expression = _expression(session, text)
            if not _Functions(session).check(expression):
                raise InputError(f"has no aggregate. {_EXAMPLE}")
            columns = list(dict.fromkeys(_column(node, table) for node in _nodes(expression, "COLUMN_REF")))
            products = list(_products(expression))
            if zero_of_nothing:
                expression = _with_zeros(expression, _expression(session, "coalesce(0, 0)"))
            statement = _parsed(session, "0")
            statement["statements"][0]["node"]["select_list"] = [expression | {"alias": ""}]
            sql = session.value("SELECT json_deserialize_sql(?)", json.dumps(statement))
        except SqlError as error:
            raise InputError(f"The label `{text}` cannot be read: {error}.") from None
        except InputError as error:
            raise InputError(f"The label `{text}` {error}") from None
        except RecursionError:
            raise InputError(f"The label `{text[:80]}...` is nested too deeply. Simplify it.") from None
        return cls(sql.removeprefix("SELECT "), columns, products)


def _parsed(session: Session, text: str) -> Node:
    return dict(json.loads(session.value("SELECT json_serialize_sql(?)", f"SELECT {text}")))


def _expression(session: Session, text: str) -> Node:
    """Returns the syntax tree of `text`, and refuses anything beside one expression, such as a FROM."""
    parsed = _parsed(session, text)
    if parsed["error"] and parsed["error_type"] == "parser":
        raise InputError(f"is not valid SQL: {parsed['error_message'].splitlines()[0]}. {_EXAMPLE}")
    statements = [statement["node"] for statement in parsed.get("statements", [])]
    bare = _parsed(session, "0")["statements"][0]["node"]
    is_bare = len(statements) == 1 and statements[0] | {"select_list": bare["select_list"]} == bare
    if not is_bare or len(statements[0]["select_list"]) != 1:
        raise InputError(f"is more than one expression. {_EXAMPLE}")
    return dict(statements[0]["select_list"][0])


def _parts(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return list(tree.values())
    return tree if isinstance(tree, list) else []


def _nodes(tree: Any, *classes: str) -> Iterator[Node]:
    if isinstance(tree, dict) and tree.get("class") in classes:
        yield tree
    for part in _parts(tree):
        yield from _nodes(part, *classes)


class _Functions:
    """What DuckDB's catalogue says of each function."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._forms: dict[str, list[tuple[Any, ...]]] = {}
        query = (
            "SELECT DISTINCT lower(function_name), function_type, stability, macro_definition FROM duckdb_functions()"
        )
        for name, *form in session.run(f"{query} WHERE function_type IN ('scalar', 'aggregate', 'macro')"):
            self._forms.setdefault(name, []).append(tuple(form))

    def check(self, expression: Node) -> bool:
        """Refuses all that could read more than the events. Returns whether the expression has an aggregate."""
        for node in _nodes(expression, *_REFUSED):
            raise InputError(f"has {_REFUSED[node['class']]}, which a label may not have. {_EXAMPLE}")
        for node in _nodes(expression, "COLUMN_REF"):
            if node["column_names"][0].lower() in _CLOCKS:
                raise _not_constant(node["column_names"][0])
        aggregates = [self._check_call(node) for node in _nodes(expression, "FUNCTION")]
        return any(aggregates)

    def _check_call(self, call: Node) -> bool:
        name = call["function_name"].lower()
        if name not in self._forms:
            raise InputError(f"calls {name}(), which is not an aggregate or scalar function of DuckDB. Check its name.")
        kinds, stabilities, definitions = zip(*self._forms[name], strict=True)
        # Some functions have forms that depend on the time zone, which is fixed. `age` of one time reads the clock.
        is_constant = "CONSISTENT" in stabilities or not any(stabilities)
        if not is_constant or (name == "age" and len(call["arguments"]) == 1):
            raise _not_constant(f"{name}()")
        in_macros = [self.check(_expression(self._session, text)) for text in definitions if text]
        return "aggregate" in kinds or any(in_macros)


def _not_constant(what: str) -> InputError:
    return InputError(f"uses {what}, whose value does not depend on the events alone. Take it out.")


def _column(node: Node, table: str) -> str:
    """Returns the column that a node reads, and takes the table's name out of the node."""
    names = node["column_names"]
    if len(names) > 1 and names[0].casefold() == table.casefold():
        del names[0]
    if len(names) > 1:
        raise InputError(f"names {'.'.join(names)}, and may read only the columns of the events '{table}'.")
    return str(names[0])


def _is_product(tree: Any) -> bool:
    return isinstance(tree, dict) and tree.get("function_name") == "*"


def _factors(node: Node) -> list[Node]:
    if node["class"] == "CAST":
        return _factors(node["child"])
    if not _is_product(node):
        return [node]
    return [factor for argument in node["arguments"] for factor in _factors(argument["expression"])]


def _products(tree: Any) -> Iterator[list[str]]:
    parts = _parts(tree)
    if _is_product(tree):
        parts = _factors(tree)
        columns = [factor["column_names"][0] for factor in parts if factor["class"] == "COLUMN_REF"]
        if len(columns) > 1:
            yield columns
    for part in parts:
        yield from _products(part)


def _with_zeros(tree: Any, coalesce: Node) -> Any:
    """Puts each sum in place of the first argument of `coalesce`."""
    if isinstance(tree, list):
        return [_with_zeros(part, coalesce) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if tree.get("function_name", "").lower() in _ZERO_OF_NOTHING:
        return coalesce | {"children": [tree | {"alias": ""}, coalesce["children"][1]]}
    return {key: _with_zeros(part, coalesce) for key, part in tree.items()}
