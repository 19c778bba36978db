"""Remembers how frames of some column types were read, since deciding that takes a third of a small request's time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from partitioning.construct.plan import BuildPlan
from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.tables.table import Table
from partitioning.tables.typed import MemoryFragment

_MOST_PLANS = 64


class FramePlans:
    """Plans for the frames that are laid over one graph, each with the schema that it gave. It keeps no rows."""

    def __init__(self) -> None:
        self._plans: dict[Any, tuple[BuildPlan, TableSchema]] = {}

    def find(self, frames: Mapping[str, pa.Table]) -> tuple[BuildPlan, TableSchema] | None:
        """Returns a plan for some frames, which are by the names that messages call them."""
        found = self._plans.get(_key(frames))
        if found is None:
            return None
        plan, schema = found
        return _with_frames(plan, frames), schema

    def keep(self, plan: BuildPlan, schema: TableSchema, model: ModelManifest) -> None:
        frames = plan.inputs.frames
        if len(self._plans) < _MOST_PLANS and _follows_from_types(plan, model):
            no_rows = {name: frame.schema.empty_table() for name, frame in frames.items()}
            self._plans[_key(frames)] = _with_frames(plan, no_rows), schema


def _key(frames: Mapping[str, pa.Table]) -> Any:
    return tuple((name, *frame.column_names, *frame.schema.types) for name, frame in frames.items())


def _follows_from_types(plan: BuildPlan, model: ModelManifest) -> bool:
    """Returns whether no cell has had a part in a plan, as those of times, labels, weights and ids in text do."""
    if model.timeline or model.settings.get("label_inputs"):
        return False
    id_columns = []
    for relation in plan.relations:
        if relation.columns.weight or relation.columns.features != model.relations[relation.name].feature_columns:
            return False
        id_columns += [(relation.table, relation.columns.src), (relation.table, relation.columns.dst)]
    for name, nodes in plan.nodes.items():
        if nodes.columns.features != model.node_types[name].feature_columns:
            return False
        id_columns += [(table, nodes.columns.id) for table in nodes.tables]
    for table, column in id_columns:
        frame = plan.inputs.frames[table.url]
        own_name = table.fragments[0].find(column)
        if own_name not in frame.column_names or not pa.types.is_integer(frame[own_name].type):
            return False
    return True


def _with_frames(plan: BuildPlan, frames: Mapping[str, pa.Table]) -> BuildPlan:
    def with_rows(table: Table) -> Table:
        (fragment,) = table.fragments
        assert isinstance(fragment, MemoryFragment)
        rows = frames[table.url]
        return replace(table, fragments=[replace(fragment, table=rows, rows=len(rows))])

    relations = {relation.name: replace(relation, table=with_rows(relation.table)) for relation in plan.relations}
    nodes = {}
    for name, of_type in plan.nodes.items():
        own_relations = [relations[relation.name] for relation in of_type.relations]
        nodes[name] = replace(of_type, tables=list(map(with_rows, of_type.tables)), relations=own_relations)
    inputs = replace(plan.inputs, frames=dict(frames))
    return replace(plan, inputs=inputs, nodes=nodes, relations=list(relations.values()))
