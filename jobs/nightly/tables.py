"""Finds and opens a night's tables, which are read as the model's were."""

import contextlib
from dataclasses import replace
from typing import Any

from jobs.nightly.settings import NightlyRequest
from partitioning.construct.plan import BuildPlan, InputTables
from partitioning.formats.manifest import ModelManifest
from partitioning.io import InputError, PartitionSettings, TableSettings
from partitioning.tables.schema import Source
from pipeline.config.embed_spec import describe_relations


def find_tables(request: NightlyRequest, model: ModelManifest) -> InputTables:
    """Lists tonight's tables. They take the model's settings, unless a --schema has others, and have no splits."""
    schema = request.read_schema(model.tables if request.schema is None else TableSettings())
    has = describe_relations(schema.typed, {name: schema.ends(name) for name in schema.edges}) if schema.typed else None
    if has and has != (had := describe_relations(model.typed, model.relation_ends)):
        raise InputError(f"Tonight's tables have {has}, and {request.model} was trained with {had}. Give its --schema.")
    if model.typed and not has:
        raise InputError(f"{request.model} was trained on the tables of a --schema. Give that, in place of --edges.")
    given: dict[str, Any] = {"edge_split_column": None}
    given |= {} if model.settings.get("label_inputs") else {"split_column": ""}  # it says which labels are inputs
    given |= {} if request.max_dangling is None else {"max_dangling": request.max_dangling}

    def as_trained(source: Source, trained: TableSettings) -> Source:
        return replace(source, settings=replace(trained, **source.keys | given))

    nodes = {name: as_trained(source, model.node_types[name].tables) for name, source in schema.nodes.items()}
    edges = {name: as_trained(source, model.relations[name].tables) for name, source in schema.edges.items()}
    return InputTables.find(replace(schema, nodes=nodes, edges=edges))


def open_tables(inputs: InputTables, model: ModelManifest) -> BuildPlan:
    """Opens tonight's tables, without their label columns if those are what fails."""
    if model.settings.get("label_inputs"):
        return BuildPlan.of(inputs, PartitionSettings(), model)
    with contextlib.suppress(InputError):  # labels only colour the report's map, and tonight's tables may have none
        return BuildPlan.of(inputs, PartitionSettings(), model)
    nodes = {
        name: replace(each, settings=replace(each.settings, label_column=""))
        for name, each in inputs.schema.nodes.items()
    }
    try:
        return BuildPlan.of(replace(inputs, schema=replace(inputs.schema, nodes=nodes)), PartitionSettings(), model)
    except InputError as error:
        raise InputError(
            f"{error} (`nightly` takes those flags from the model: mend the table, or train again.)"
        ) from None
