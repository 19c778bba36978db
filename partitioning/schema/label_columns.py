"""The columns of the events that a label reads, each in one type for all files."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.times import TimeKind
from partitioning.io import Flag, InputError
from partitioning.schema.label import Label
from partitioning.schema.opened import OpenDatabase, require_column
from partitioning.tables.features import holds_times
from partitioning.tables.finding import first_values, time_kind, type_clash, types_of
from partitioning.tables.fragments import Batch
from partitioning.tables.table import Table
from partitioning.tables.times import read_times, time_type, times_as
from partitioning.tables.types import is_moment, is_number, is_text
from partitioning.tables.values import read_ids
from partitioning.tables.zones import zone_of

_FLAG = Flag("feature_columns")
_SAMPLED_CELLS = 1000
_MOST_DECIMALS = 9  # with more, a product of a few might not fit in 38 digits


@dataclass(frozen=True)
class LabelColumns:
    """How those columns are handed to SQL.

    Attributes:
        types: Of each column, by the label's name for it. Numbers are 64 bits wide, so that products do not overflow.
        keys: Those that hold keys.
        times: Those that hold times. A zoned one is given as its own clocks show it, so hour() is the local hour.
        products: The label's products of features, as the schema spells those.
    """

    types: dict[str, pa.DataType]
    keys: set[str]
    times: dict[str, TimeKind]
    products: list[list[str]]

    @classmethod
    def of(cls, opened: OpenDatabase, events: str, table: Table, label: Label) -> Self:
        entry = opened.database.tables[events]
        types = {}
        keys = set()
        times = {}
        for name in {name.casefold(): name for name in label.columns}.values():
            if name.startswith("#"):
                raise InputError(f"The label cannot read column '{name}', whose name starts with #. Rename it.")
            require_column(table, name)
            if name.casefold() in map(str.casefold, entry.id_columns):
                keys.add(name)
                types[name] = opened.id_type(events, name)
                continue
            types[name] = _widest_type(table, name)
            if is_moment(types[name]) or (is_text(types[name]) and _is_times(table, name)):
                times[name] = time_kind(table, name, _FLAG)
                types[name] = time_type(times[name], zone_of(table, name))
        features = {name.casefold(): name for name in entry.settings.feature_columns or ()}
        for name in entry.settings.categorical_columns:
            features.pop(name.casefold(), None)
        products = [[features.get(name.casefold(), "") for name in product] for product in label.products]
        distinct = dict.fromkeys(tuple(product) for product in products if all(product))
        return cls(types, keys, times, [list(product) for product in distinct])

    def empty(self) -> dict[str, pa.Array]:
        return {name: _on_own_clock(pa.array([], kind)) for name, kind in self.types.items()}

    def read(self, batch: Batch) -> dict[str, pa.Array]:
        return {name: self._read(batch, name, kind) for name, kind in self.types.items()}

    def _read(self, batch: Batch, name: str, kind: pa.DataType) -> pa.Array:
        if name in self.keys:
            return read_ids(batch, name, required=False).cast(kind)
        if name in self.times:
            return _on_own_clock(times_as(read_times(batch, name, self.times[name], required=False), kind))
        cells = batch.columns[name]
        if pa.types.is_decimal(cells.type):  # Arrow's own cast to a float may miss the nearest one
            cells = cells.cast(pa.string())
        cells = cells.cast(kind, safe=False)
        return pc.if_else(pc.is_nan(cells), None, cells) if kind == pa.float64() else cells


def _is_times(table: Table, name: str) -> bool:
    return holds_times(first_values(table.fragments, name, _SAMPLED_CELLS))


def _on_own_clock(cells: pa.Array) -> pa.Array:
    return pc.local_timestamp(cells) if getattr(cells.type, "tz", None) else cells


def _widest_type(table: Table, name: str) -> pa.DataType:
    found = types_of(table, name, _FLAG, lambda _: True, "")
    types = {_widened(kind) for kind in found}
    if len(types) > 1 and all(map(is_moment, types)):
        return types.pop()
    if types and all(map(pa.types.is_decimal, types)):
        return max(types, key=lambda kind: kind.scale)
    if not types or (len(types) > 1 and all(map(is_number, types))):
        return pa.float64()
    if len(types) > 1:
        raise type_clash(name, found)
    return types.pop()


def _widened(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_decimal128(kind) and 0 <= kind.scale <= _MOST_DECIMALS:  # money stays exact
        return pa.decimal128(38, kind.scale)
    if kind == pa.uint64() or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return pa.float64()
    if pa.types.is_integer(kind):
        return pa.int64()
    return pa.large_string() if is_text(kind) else kind
