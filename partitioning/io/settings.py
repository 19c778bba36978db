"""How settings are declared, and those that say how tables become a graph.

A setting is one dataclass field. Flags, YAML keys and the Python functions' arguments all derive from it, and its
type and bounds are checked when the dataclass is built.
"""

import dataclasses
import functools
import json
import numbers
import os
import reprlib
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar, Union, dataclass_transform, get_args, get_origin

from partitioning.io.errors import Flag, InputError, flag

MAX_PARTS = 4096
_LARGEST = {int: 2**63 - 1, float: 1e290}  # of a setting that has no bound of its own
_PLAIN_TYPES = {type(None), bool, int, float, str}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
S = TypeVar("S", bound="Settings")
Location = str | os.PathLike[str]


class Frame(Protocol):
    """A data frame of pandas, Polars, Arrow or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Names = str | tuple[str, ...] | list[str]


def setting(
    help: str,
    *,
    default: Any = dataclasses.MISSING,
    low: float | None = None,
    high: float | None = None,
    metavar: str = "",
    choices: Iterable[str] = (),
    kw_only: bool = True,
) -> Any:
    """Declares a field of a `Settings` class. A boolean `x` has the flags --x and --no-x.

    Args:
        help: What `--help` says of it.
        default: Its value if it is not given. Without one, it is required.
        low: The least number that it may be.
        high: The largest.
        metavar: What stands for its value in `--help`.
        choices: The words that it may be, if its type is no `Literal`.
        kw_only: False makes it a positional argument.
    """
    metadata = {"help": help, "low": low, "high": high, "metavar": metavar, "choices": tuple(choices)}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    """Returns the words that a setting may be, from its `Literal` type or its metadata. Most settings have none."""
    kind = alternatives(field.type)[0]
    return get_args(kind) if get_origin(kind) is Literal else field.metadata["choices"]


def is_boolean(field: dataclasses.Field[Any]) -> bool:
    return alternatives(field.type)[0] is bool


def negation(name: str) -> str:
    """Returns the name under which a boolean setting is switched off: `no_report` is the flag --no-report."""
    return f"no_{name}"


def to_boolean(name: str, value: Any) -> bool:
    """Reads the value of a boolean setting, which from a YAML file is text such as `yes`."""
    if str(value).lower() not in _TRUTHS:
        raise InputError(Flag(name), f" must be true or false, not {reprlib.repr(value)}.")
    return _TRUTHS[str(value).lower()]


def shown(field: dataclasses.Field[Any]) -> str:
    """Returns a setting's name for a message: its flag, or for a positional argument its name in capitals."""
    return flag(field.name) if field.kw_only else field.name.upper()


def repeatable(field: dataclasses.Field[Any]) -> bool:
    """Returns whether a setting takes several values by repeating its flag, because a value may hold commas."""
    several = any(get_origin(kind) is tuple for kind in alternatives(field.type))
    return several and field.metadata["metavar"] in ("URL", "IDS", "COMMAND", "PATH")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union type, or else the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(setting,))
@dataclass(frozen=True)
class Settings:
    """The base of all settings. A subclass becomes a frozen dataclass, whose fields are declared by `setting`.

    Building one checks each field, and converts text from a flag or from YAML to its type.
    """

    # A command sets these two on its request. Any other instance, be it a copy of one, has them empty.
    given: ClassVar[frozenset[str]] = frozenset()  # the settings that the user named, even at their defaults
    from_config: ClassVar[frozenset[str]] = frozenset()  # those of them that came from the --config file

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_plain = type(value) in _PLAIN_TYPES or (type(value) is tuple and not value)
            object.__setattr__(self, field.name, (_checked_once if is_plain else _checked)(field, value))

    def values(self, group: type["Settings"]) -> dict[str, Any]:
        """Returns the settings that the class `group` declares, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(group)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def changed(self, group: type["Settings"]) -> dict[str, Any]:
        """Returns, by flag, those settings of the class `group` that are not at their defaults.

        A run is identified by these, so adding a new setting leaves old runs resumable.
        """
        defaults = group().values(group)
        return {flag(name): value for name, value in self.values(group).items() if value != defaults[name]}

    def with_values(self, **values: Any) -> Self:
        """Returns a request with some other values, which still knows what the user named."""
        request = dataclasses.replace(self, **values)
        object.__setattr__(request, "given", self.given)
        object.__setattr__(request, "from_config", self.from_config)
        return request

    def subset(self, group: type[S]) -> S:
        """Returns just the settings that the class `group` declares, as an instance of it."""
        return group(**self.values(group))


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """Returns `value` as the field's type, or refuses it."""
    kinds = alternatives(field.type)
    if value is None and type(None) in kinds:
        return None
    for kind in kinds:
        if get_origin(kind) is dict:
            return _mapping(field, value)
        if get_origin(kind) is tuple:
            return tuple(_one_of(field, alternatives(get_args(kind)[0]), item) for item in _items(field, value))
    return _one_of(field, kinds, value)


# A server copies a table's settings several times for each request.
@functools.lru_cache(4096, typed=True)
def _checked_once(field: dataclasses.Field[Any], value: Any) -> Any:
    return _checked(field, value)


def _mapping(field: dataclasses.Field[Any], value: Any) -> dict[str, Any] | None:
    """Reads a dict, or YAML text, that holds only what JSON can."""
    import yaml

    from partitioning.io.yaml_files import load_yaml

    try:
        mapping = load_yaml(value) if isinstance(value, str) else value
        if isinstance(mapping, dict):
            return json.loads(json.dumps(mapping, allow_nan=False)) or None
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        pass
    raise _refusal(field, "map names to plain values, as '{name: value}' does", reprlib.repr(value))


def _refusal(field: dataclasses.Field[Any], wanted: str, found: str) -> InputError:
    name = Flag(field.name) if field.kw_only else shown(field)
    return InputError(name, f" must {wanted}, not {found}.")


def _one_of(field: dataclasses.Field[Any], kinds: tuple[Any, ...], value: Any) -> Any:
    """Converts a single value to one of the types that its setting allows."""
    if choices(field):
        return _word(field, value)
    if kinds[0] is bool:
        return to_boolean(field.name, value)
    if str in kinds and (int not in kinds or isinstance(value, str | os.PathLike)):
        return _text(field, value)
    return _number(field, int if int in kinds else float, value)


def _items(field: dataclasses.Field[Any], value: Any) -> list[Any]:
    if isinstance(value, tuple | list | range | set | frozenset):
        return list(value)
    if hasattr(value, "to_pylist") or getattr(value, "ndim", 0) == 1:  # an array or a series
        return list(value.to_pylist() if hasattr(value, "to_pylist") else value.tolist())
    if isinstance(value, str) and not repeatable(field):
        return [item.strip() for item in value.split(",")] if value else []
    return [value]


def _word(field: dataclasses.Field[Any], value: Any) -> Any:
    allowed = choices(field)
    if isinstance(value, bool) and "on" in allowed:
        return "on" if value else "off"
    if value not in allowed:
        raise _refusal(field, f"be one of {', '.join(allowed)}", reprlib.repr(value))
    return value


def _text(field: dataclasses.Field[Any], value: Any) -> str:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):  # a column's position
        return str(value)
    if field.metadata["metavar"] == "TIME":  # a number, a date or a datetime, of Python, NumPy or pandas
        return str(value)
    if not isinstance(value, str | os.PathLike):
        raise _refusal(field, "be a name or a path", f"a {type(value).__name__}")
    return str(os.fspath(value))


def _number(field: dataclasses.Field[Any], kind: Any, value: Any) -> Any:
    """Converts a value to `kind`, which is int or float. A setting without a lower bound is an id."""
    low = field.metadata["low"]
    if low is None and isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return kind(value)  # an id that pandas has made a float
    wanted = "be a whole number" if kind is int else "be a number"
    accepted = numbers.Integral if kind is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, str | accepted):
        raise _refusal(field, wanted, reprlib.repr(value))
    try:
        number = kind(value)
    except (ValueError, OverflowError):
        raise _refusal(field, wanted, reprlib.repr(value)) from None
    high = field.metadata["high"] or _LARGEST[kind]
    if low is None or low <= number <= high:
        return number
    if field.metadata["high"] is None and not number > low:
        raise _refusal(field, f"{wanted} from {low} up", reprlib.repr(value))
    raise _refusal(field, f"{wanted} from {low} to {high}", reprlib.repr(value))


class TableSettings(Settings):
    """How the tables are read. A model keeps these."""

    id_column: str = setting("The column of node ids, which are integers or strings.", default="id", metavar="NAME")
    row_number_ids: bool = setting("Use row numbers as node ids, for a node table without an id column.", default=False)
    first_row_number: int = setting("With --row-number-ids, the id of the first row: 0 or 1.", default=0, low=0, high=1)
    feature_columns: Names | None = setting(
        "The columns of node features: numbers, categories, lists of either, or timestamps. Give names, patterns (f*) "
        "or positions (2-9). [default: features, if there is such a column]",
        default=None,
        metavar="A,B",
    )
    categorical_columns: Names = setting(
        "More node feature columns, which are read as categories even if they contain numbers.",
        default=(),
        metavar="A,B",
    )
    text_columns: Names = setting(
        "Columns of free text, such as titles. A column that is in no node table is looked for in the edge table.",
        default=(),
        metavar="A,B",
    )
    label_column: str | None = setting(
        "The column of node labels. Give '' to ignore labels. [default: label, if there is such a column]",
        default=None,
        metavar="NAME",
    )
    split_column: str | None = setting(
        "The column that marks each node train, val or test. Give '' to ignore it. [default: split, or boolean "
        "columns such as train_mask or is_test; else 80/10/10 by a hash of the id]",
        default=None,
        metavar="NAME",
    )
    node_time_column: str | None = setting(
        "The column with the time from which each row of the node table is valid. An id may then have several rows, "
        "one for each version.",
        default=None,
        metavar="NAME",
    )
    src_column: str = setting("The column with the id of each edge's source node.", default="src", metavar="NAME")
    dst_column: str = setting("The column with the id of each edge's destination node.", default="dst", metavar="NAME")
    src_type: str | None = setting(
        "A name for the type of the source nodes, such as user. Nodes of different types may have the same id.",
        default=None,
        metavar="NAME",
    )
    dst_type: str | None = setting(
        "A name for the type of the destination nodes, such as item.", default=None, metavar="NAME"
    )
    edge_label_column: str | None = setting(
        "The column of edge labels to learn and predict. For edges within one node type, it implies --both-directions.",
        default=None,
        metavar="NAME",
    )
    edge_split_column: str | None = setting(
        "The column that marks each edge train, val or test. Training sees only the train edges. Give '' to ignore "
        "it. [default: a column named as for --split-column]",
        default=None,
        metavar="NAME",
    )
    weight_column: str | None = setting(
        "The column of edge weights, for a weighted mean of the neighbours. Edges of weight 0 are dropped.",
        default=None,
        metavar="NAME",
    )
    time_column: str | None = setting(
        "The column with each edge's time: timestamps, dates or numbers. With it, repeated edges are kept.",
        default=None,
        metavar="NAME",
    )
    edge_feature_columns: Names = setting(
        "The columns of edge features, of the same kinds as --feature-columns.", default=(), metavar="A,B"
    )
    edge_categorical_columns: Names = setting(
        "More edge feature columns, which are read as categories even if they contain numbers.",
        default=(),
        metavar="A,B",
    )
    edge_text_columns: Names = setting(
        "Columns of free text in the edge table, such as reviews.", default=(), metavar="A,B"
    )
    header: Literal["auto", "yes", "no"] = setting(
        "Whether CSV and other text tables start with a header line. Without one, name columns by position, counting "
        "from 1.",
        default="auto",
    )
    separator: str | None = setting(
        "The column separator of CSV and other text tables. [default: detected among tab, semicolon, |, comma and "
        "spaces]",
        default=None,
        metavar="TEXT",
    )
    quoting: Literal["auto", "csv", "backslash", "none"] = setting(
        'How text tables write a " inside a quoted cell: doubled (csv) or after a backslash (backslash). With none, '
        '" is an ordinary character. auto is csv, but refuses quotes that look like mistakes.',
        default="auto",
    )
    directed: bool = setting(
        "Follow edges one way: a node aggregates only from the sources of its incoming edges. Without it, edges are "
        "undirected.",
        default=False,
    )
    both_directions: bool = setting(
        "A node aggregates from its incoming and its outgoing edges separately, with different model weights for each "
        "direction.",
        default=False,
    )
    max_dangling: float = setting(
        "Fraction of edge rows that may have an unknown or missing node id. Such rows are dropped, and a larger "
        "fraction is an error.",
        default=0.01,
        low=0,
        high=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_row_number and not self.row_number_ids:
            raise InputError(Flag("first_row_number"), " needs ", Flag("row_number_ids"), ".")
        if self.directed and self.both_directions:
            raise InputError(
                Flag("directed"), " follows edges one way, and ", Flag("both_directions"), " both. Give one of them."
            )
        if self.separator is not None:
            separator = self.separator.replace("\\t", "\t")
            object.__setattr__(self, "separator", separator)
            if not separator or not separator.isascii() or set(separator) & set('"\r\n\0\\'):
                raise InputError(
                    Flag("separator"), f" must be ASCII, with no quote, backslash or line break: {separator!r}."
                )


class TargetSettings(Settings):
    """What is to be predicted. `partition` notes these as defaults for `train` and `evaluate`."""

    target_type: str | None = setting(
        "In a graph with node types, the type whose labels are predicted. [default: the one that has labels]",
        default=None,
        metavar="NAME",
    )
    task: Literal["classification", "regression"] | None = setting(
        "Whether the labels are classes, or numbers to predict. [default: regression if some labels are not whole "
        "numbers]",
        default=None,
    )


class PartitionSettings(TargetSettings, TableSettings):
    """How the tables are read, and how the graph is cut into parts."""

    text_model: Location | None = setting(
        "Encode text columns with this sentence-transformers model: NAME, NAME@REVISION or a folder. [default: TF-IDF]",
        default=None,
        metavar="NAME",
    )
    parts: int = setting("How many parts to partition the graph into.", default=8, low=1, high=MAX_PARTS)
    method: Literal["hash", "metis", "propagation"] = setting(
        "How nodes are assigned to parts. hash goes by the id. The others keep neighbours together: metis needs "
        "pymetis and runs in one process, and propagation scales to large graphs.",
        default="hash",
    )
