"""How settings are declared, and those that say how tables become a graph.

A setting is one dataclass field. Flags, YAML keys and the Python functions' arguments all derive from it, and its
type and bounds are checked when the dataclass is built.
"""

import dataclasses
import json
import numbers
import os
import reprlib
import types
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from partitioning.errors import InputError

MAX_PARTS = 4096
_LARGEST = {int: 2**63 - 1, float: 1e290}  # of a setting that has no bound of its own
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
S = TypeVar("S", bound="Settings")
Location = str | os.PathLike[str]
Names = str | tuple[str, ...] | list[str]


def about(help: str, *, low: float | None = None, high: float | None = None, metavar: str = "") -> dict[str, Any]:
    """A setting's metadata: its line of help and inclusive bounds."""
    return {"help": help, "low": low, "high": high, "metavar": metavar}


def flag(name: str) -> str:
    """A name that Python keeps for itself, such as `from`, ends in an underscore there."""
    return "--" + name.rstrip("_").replace("_", "-")


def shown(field: dataclasses.Field[Any]) -> str:
    """A setting as the command line spells it."""
    return flag(field.name) if field.kw_only else field.name.upper()


def repeatable(field: dataclasses.Field[Any]) -> bool:
    """Its values may hold commas, so there is a word on the command line for each."""
    several = any(get_origin(kind) is tuple for kind in alternatives(field.type))
    return several and field.metadata["metavar"] in ("URL", "IDS", "COMMAND")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks every field, and turns text (from a flag or YAML) into the declared type."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    def values(self, of: type["Settings"]) -> dict[str, Any]:
        """The settings that the class `of` declares, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(of)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def changed(self, of: type["Settings"]) -> dict[str, Any]:
        """Those of them that are not at their defaults, by flag, so that adding a setting leaves old runs resumable."""
        defaults = of().values(of)
        return {flag(name): value for name, value in self.values(of).items() if value != defaults[name]}

    def subset(self, of: type[S]) -> S:
        return of(**self.values(of))


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    kinds = alternatives(field.type)
    if value is None and type(None) in kinds:
        return None
    for kind in kinds:
        if get_origin(kind) is dict:
            return _mapping(field, value)
        if get_origin(kind) is tuple:
            return tuple(_one_of(field, alternatives(get_args(kind)[0]), item) for item in _items(field, value))
    return _one_of(field, kinds, value)


def _mapping(field: dataclasses.Field[Any], value: Any) -> dict[str, Any] | None:
    """From a dict or YAML text. It must hold only what a manifest can."""
    import yaml

    try:
        mapping = yaml.safe_load(value) if isinstance(value, str) else value
        if isinstance(mapping, dict):
            return json.loads(json.dumps(mapping, allow_nan=False)) or None
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        pass
    raise InputError(
        f"{shown(field)} must map names to plain values, as '{{name: value}}' does, not {reprlib.repr(value)}."
    )


def _one_of(field: dataclasses.Field[Any], kinds: tuple[Any, ...], value: Any) -> Any:
    if int in kinds and not (str in kinds and isinstance(value, str | os.PathLike)):
        return _scalar(field, int, value)
    return _scalar(field, str if str in kinds else kinds[0], value)


def _items(field: dataclasses.Field[Any], value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, str) and not repeatable(field):
        return [item.strip() for item in value.split(",")] if value else []
    return [value]


def _scalar(field: dataclasses.Field[Any], kind: Any, value: Any) -> Any:
    def refuse(wanted: str) -> InputError:
        return InputError(f"{shown(field)} must be {wanted}, not {reprlib.repr(value)}.")

    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise refuse("one of " + ", ".join(get_args(kind)))
        return value
    if kind is bool:
        if str(value).lower() not in _TRUTHS:
            raise refuse("true or false")
        return _TRUTHS[str(value).lower()]
    if kind is str:
        if type(value) is int:  # a column's position
            return str(value)
        if not isinstance(value, str | os.PathLike):
            raise InputError(
                f"{shown(field)} must be a name or a path, not a {type(value).__name__}. Save a table first."
            )
        return os.fspath(value)
    wanted = "a whole number" if kind is int else "a number"
    if isinstance(value, bool) or not isinstance(value, str | (numbers.Integral if kind is int else numbers.Real)):
        raise refuse(wanted)
    try:
        number = kind(value)
    except (ValueError, OverflowError):
        raise refuse(wanted) from None
    low, high = field.metadata["low"], field.metadata["high"]
    if low is None:  # an id
        return number
    if not low <= number <= (high or _LARGEST[kind]):
        raise refuse(
            f"{wanted} from {low} " + ("up" if high is None and not number > low else f"to {high or _LARGEST[kind]}")
        )
    return number


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """How the tables are read. A model keeps these."""

    id_column: str = dataclasses.field(default="id", metadata=about("Node ids: integers or strings.", metavar="NAME"))
    row_number_ids: bool = dataclasses.field(
        default=False, metadata=about("The node table has no ids: a node's id is the number of its row.")
    )
    first_row_number: int = dataclasses.field(
        default=0, metadata=about("With --row-number-ids, the first row's.", low=0, high=1)
    )
    feature_columns: Names | None = dataclasses.field(
        default=None,
        metadata=about(
            "Numbers, lists of them, or text; by name, pattern (f*) or position (2-9). [default: features, if there]",
            metavar="A,B",
        ),
    )
    categorical_columns: Names = dataclasses.field(
        default=(), metadata=about("More features, whose values are names even if they are numbers.", metavar="A,B")
    )
    label_column: str | None = dataclasses.field(
        default=None, metadata=about("Labels; '' ignores them. [default: label, if there]", metavar="NAME")
    )
    split_column: str | None = dataclasses.field(
        default=None,
        metadata=about(
            "train, val or test; '' ignores it. [default: split, or train_mask, val_mask and test_mask; "
            "else 80/10/10 by a hash of the id]",
            metavar="NAME",
        ),
    )
    src_column: str = dataclasses.field(default="src", metadata=about("Where an edge starts.", metavar="NAME"))
    dst_column: str = dataclasses.field(default="dst", metadata=about("Where an edge ends.", metavar="NAME"))
    weight_column: str | None = dataclasses.field(
        default=None, metadata=about("Edge weights, for a weighted mean of neighbours.", metavar="NAME")
    )
    header: Literal["auto", "yes", "no"] = dataclasses.field(
        default="auto", metadata=about("Whether text tables have one. Without, columns go by position, from 1.")
    )
    separator: str | None = dataclasses.field(
        default=None,
        metadata=about("Between the columns of text tables. [default: a tab, ; | , or blanks]", metavar="TEXT"),
    )
    quoting: Literal["auto", "csv", "backslash", "none"] = dataclasses.field(
        default="auto",
        metadata=about(
            'A " in a quoted cell is doubled (csv) or escaped, or quotes nothing. auto is csv, with checks.'
        ),
    )
    directed: bool = dataclasses.field(
        default=False, metadata=about("A node aggregates from the sources of its in-edges only.")
    )
    max_dangling: float = dataclasses.field(
        default=0.01, metadata=about("Share of edge rows that may name unknown nodes.", low=0, high=1)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_row_number and not self.row_number_ids:
            raise InputError("--first-row-number needs --row-number-ids.")
        if self.separator is not None:
            object.__setattr__(self, "separator", separator := self.separator.replace("\\t", "\t"))
            if not separator or not separator.isascii() or set(separator) & set('"\r\n\0\\'):
                raise InputError(f"--separator must be ASCII, with no quote, backslash or line break: {separator!r}.")


@dataclass(frozen=True, kw_only=True)
class PartitionSettings(TableSettings):
    parts: int = dataclasses.field(default=8, metadata=about("Parts to cut the graph into.", low=1, high=MAX_PARTS))
    method: Literal["hash", "metis"] = dataclasses.field(
        default="hash", metadata=about("metis keeps neighbours in one part, and needs pymetis.")
    )
