"""Finds and opens a night's tables, which are read as the model's were."""

import contextlib
from dataclasses import replace
from typing import Any

from jobs.nightly.settings import NightlyRequest
from partitioning.construct.outline import outline_manifest
from partitioning.construct.plan import BuildPlan, InputTables
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, PartitionSettings, TableSettings
from partitioning.schema.schema import Source
from pipeline.config.model_fit import check_manifest_fit, describe_relations
from pipeline.encoders.text_model import check_text_model


def find_tables(request: NightlyRequest, model: ModelManifest) -> InputTables:
    """Lists tonight's tables. They take the model's settings, unless a --schema has others, and have no splits."""
    schema = request.read_schema(model.tables if request.schema is None else TableSettings())
    known = {name: source for name, source in schema.edges.items() if not source.is_shortcut or name in model.relations}
    schema = replace(schema, edges=known)  # a question that was added since training changes nothing
    if schema.typed:
        has = describe_relations(True, {name: schema.ends(name) for name in schema.edges})
        had = describe_relations(model.typed, model.relation_ends)
        if has != had:
            raise InputError(
                f"Tonight's tables have {has}, and {request.model} was trained with {had}. Give its --schema."
            )
    elif model.typed:
        raise InputError(f"{request.model} was trained on the tables of a --schema. Give that, in place of --edges.")
    given: dict[str, Any] = {"edge_split_column": None}
    if not model.settings.get("label_inputs"):  # for which the split says which labels are inputs
        given["split_column"] = ""
    if request.max_dangling is not None:
        given["max_dangling"] = request.max_dangling

    def as_trained(source: Source, trained: TableSettings) -> Source:
        return replace(source, settings=replace(trained, **source.keys | given))

    nodes = {name: as_trained(source, model.node_types[name].tables) for name, source in schema.nodes.items()}
    edges = {name: as_trained(source, model.relations[name].tables) for name, source in schema.edges.items()}
    for name, source in edges.items():  # a graph keeps the rows of a relation with labels, and only these are scored
        is_scored = request.predictions and name == model.labelled_relation
        label = (source.settings.edge_label_column or "label") if is_scored else None
        edges[name] = replace(source, settings=replace(source.settings, edge_label_column=label))
    return InputTables.find(replace(schema, nodes=nodes, edges=edges))


def open_tables(inputs: InputTables, model_folder: Folder, model: ModelManifest) -> BuildPlan:
    """Opens tonight's tables, and refuses columns that the model does not fit."""
    if model.text_model:
        check_text_model(model.text_model)
    tables = _open_as_trained(inputs, model)
    check_manifest_fit(outline_manifest(tables), "tonight's graph", model_folder, model)
    return tables


def _open_as_trained(inputs: InputTables, model: ModelManifest) -> BuildPlan:
    """Leaves out their label columns, if those are what fails."""
    if model.settings.get("label_inputs"):
        return BuildPlan.of(inputs, PartitionSettings(), model)
    with contextlib.suppress(InputError):  # labels only colour the report's map, and tonight's tables may have none
        return BuildPlan.of(inputs, PartitionSettings(), model)
    nodes = {
        name: replace(source, settings=replace(source.settings, label_column=""))
        for name, source in inputs.schema.nodes.items()
    }
    try:
        return BuildPlan.of(replace(inputs, schema=replace(inputs.schema, nodes=nodes)), PartitionSettings(), model)
    except InputError as error:
        raise InputError(
            f"{error} (`nightly` takes those flags from the model: fix the table, or train again.)"
        ) from None
