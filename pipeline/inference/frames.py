"""Makes a graph of a user's data frames, alone or laid over a stored graph, and refuses those that misfit the model."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.construct.frame_plans import FramePlans
from partitioning.construct.frames import read_frames
from partitioning.construct.overlay import GraphRows, Overlay
from partitioning.formats.lookup import GraphLookup
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import InputError
from partitioning.io.errors import Flag
from pipeline.config.model_fit import check_label_type, schema_differences
from pipeline.encoders.text_model import encode_texts


class FrameGraph(NamedTuple):
    """A graph for a `LocalSource`, which lives as long as one call needs it."""

    graph: Overlay
    nodes: dict[NodeType, np.ndarray]  # the node of each row of a node frame; without one, the ends of the edges


def graph_of_frames(
    where: object,
    model: ModelManifest,
    nodes: Mapping[NodeType, pa.Table],
    edges: Mapping[str, pa.Table],
    stored: GraphLookup | None = None,
    plans: FramePlans | None = None,
) -> FrameGraph:
    """Reads frames for a model. Nothing is written anywhere.

    Args:
        where: Names the model in messages, as its folder does.
        model: The model's manifest.
        nodes: Frames by node type, as `as_table` gives them. A type may have none.
        edges: Frames of edges, by relation.
        stored: A graph that fits the model, over which the rows are laid. Without it, they are the whole graph.
        plans: Those of earlier calls with the same model and graph.
    """
    encode = functools.partial(encode_texts, model.text_model) if model.text_model else None
    try:
        rows, id_hashes = read_frames(model, nodes, edges, stored, encode, plans)
        _check_fit(rows, where, model)
    except InputError as error:
        if any(isinstance(part, Flag) for part in error.parts):
            advice = "Give rows like those that the model was trained on, with a row in `nodes` for each new node."
            raise error.without_flags().with_advice(advice) from None
        raise
    graph = Overlay(stored, rows)
    return FrameGraph(graph, {node_type: graph.find(node_type, hashes) for node_type, hashes in id_hashes.items()})


def _check_fit(rows: GraphRows, where: object, model: ModelManifest) -> None:
    differences = schema_differences(rows.schema, model)
    if differences:
        raise InputError(f"The model {where} does not fit the frames: {'; '.join(differences)}.")
    if model.settings.get("label_inputs") and model.target_type in rows.nodes:
        labelled = rows.nodes[model.target_type]
        found = str(labelled["label"].type) if "label" in labelled.column_names else None
        check_label_type(found, "`nodes`", where, model)
    if rows.schema.timeline and model.timeline:
        rows.schema.timeline.check_comparable("a time in `nodes` or `edges`", model.timeline, f"the model {where}")
