"""`TrainedModel.embed` and `predict`: a few data frames are a graph in memory, or are laid over one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from partitioning.construct.linked_rows import table_names
from partitioning.formats.embeddings import as_lists
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType, choose_type, known_name
from partitioning.io import Folder, InputError, Location, listed
from partitioning.schema.as_graph import joined_tables
from partitioning.schema.frames import as_table
from pipeline.config.clock import on_models_clock
from pipeline.config.embed_plan import night_to_align_to
from pipeline.heads.head import head_of
from pipeline.inference.frames import graph_of_frames
from pipeline.inference.id_files import SavedIdVectors
from pipeline.inference.local import LocalSource
from pipeline.inference.predictor import Predictor
from pipeline.nn.model import Model
from pipeline.sampling.query import Query
from pipeline.serving.request import Request
from pipeline.serving.served import ServedGraph
from pipeline.stores import Seeds


@dataclass(frozen=True)
class LoadedModel:
    """A loaded model, with what it keeps from one call to the next."""

    folder: Folder
    manifest: ModelManifest
    model: Model
    id_vectors: SavedIdVectors


@torch.no_grad()
def embed_frames(
    loaded: LoadedModel, nodes: Any, edges: Any, node_type: NodeType | None, at: Any, align_to: Location | None
) -> pa.Table:
    """Returns a row for each node of one type, in the order of its frame if it has one.

    `TrainedModel.embed` describes the arguments.
    """
    manifest = loaded.manifest
    model = loaded.model
    _refuse_joined_tables(loaded)
    node_type = choose_type(node_type or manifest.target_type, list(manifest.node_types), "type", loaded.folder)
    node_frames = _by_name(nodes, list(manifest.node_types), "nodes", node_type)
    edge_frames = _by_name(edges, list(manifest.relations), "edges", None)
    if node_type not in node_frames and not any(map(len, edge_frames.values())):
        raise InputError("Give `nodes`, `edges` or both.")
    _check_no_edges_are_forgotten(manifest, edge_frames)
    time = _time(loaded, at)

    graph, nodes_by_type = graph_of_frames(loaded.folder, manifest, node_frames, edge_frames)
    if node_type not in nodes_by_type:
        raise InputError(f"The frames name no {node_type}. Give `nodes` of that type, or choose another `type`.")
    asked = nodes_by_type[node_type]
    query = Query((Seeds(node_type, torch.from_numpy(asked)),), time=time)
    embeddings = Predictor(model, LocalSource(graph, loaded.id_vectors)).predict(query).embeddings()

    vectors = embeddings.numpy()
    if align_to is not None:
        rotations = night_to_align_to(Folder(align_to), loaded.folder, manifest).rotations()
        vectors = vectors @ rotations[node_type] if rotations else vectors
    distinct, places = np.unique(asked, return_inverse=True)
    ids = graph.take_nodes(node_type, distinct, None).read_column("id").take(places)
    columns = {"id": ids, "embedding": as_lists(vectors)}
    if manifest.predicts and node_type == manifest.target_type and not manifest.labelled_relation:
        head = head_of(model)
        columns |= head.columns(head.predict(head(embeddings)).numpy())
    return pa.table(columns)


def predict_frames(
    served: ServedGraph, ids: Any, nodes: Any, edges: Any, node_type: NodeType | None, at: Any
) -> pa.Table:
    """`TrainedModel.predict` describes the arguments."""
    node_names, edge_names = table_names(served.spec.graph.manifest)
    if isinstance(ids, str) or not isinstance(ids, Iterable | None):
        raise InputError(f"`ids` must be a list, as in ids=[{ids!r}].")
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        ids = ids.to_pylist()
    elif hasattr(ids, "columns"):
        raise InputError("`ids` is a data frame. Give its column of ids, or a list of pairs.")
    elif ids is not None and hasattr(ids, "tolist"):
        ids = ids.tolist()
    request = Request(
        ids=None if ids is None else list(ids),
        node_type=node_type,
        nodes=_by_name(nodes, node_names, "nodes", node_type or served.default_type),
        edges=_by_name(edges, edge_names, "edges", None),
        at=at,
    )
    return served.predict(request)


def _refuse_joined_tables(loaded: LoadedModel) -> None:
    joined = joined_tables(loaded.manifest)
    if joined:
        raise InputError(
            f"{loaded.folder} follows the `references` of {listed(joined)}, which data frames do not stand in for. "
            "Load the model with its `graph`, and call `predict`."
        )


def _time(loaded: LoadedModel, at: Any) -> float | None:
    """Returns `at` as the model takes it. The frames cannot stand in for it, as each call would have its own now."""
    timeline = loaded.manifest.timeline
    if not timeline:
        if at is not None:
            raise InputError(f"`at` needs times, and {loaded.folder} was trained without. Leave it out.")
        return None
    if at is None:
        raise InputError(
            f"{loaded.folder} reads how long ago things happened, so it needs the time at which you ask. Give `at`, as "
            f"in at='{timeline.show(timeline.latest)}'."
        )
    return on_models_clock(timeline.parse(str(at), "at", loaded.folder), loaded.manifest, None)


def _check_no_edges_are_forgotten(manifest: ModelManifest, given: dict[str, pa.Table]) -> None:
    """Refuses a call that gives no frame for some relation, since the embeddings would be wrong without a sign.

    A model that uses time is exempt: in training it has seen nodes from before their first edge.
    """
    missing = [name for name in manifest.relations if name not in given]
    if missing and not manifest.timeline:
        which = f" of {listed(missing)}" if manifest.typed else ""
        raise InputError(
            f"A node's embedding depends on its neighbours, so the model needs `edges`{which}. If these nodes have "
            "none, give a frame with no rows."
        )


def _by_name(frames: Any, known: list[str], argument: str, default: str | None) -> dict[str, pa.Table]:
    """Returns frames by their node type or relation. A single one is of the `default`, or of the only one `known`."""
    if frames is None:
        return {}
    if _is_rows(frames):
        frames = pa.Table.from_pylist(frames)
    if isinstance(frames, Mapping):
        frames = {name: pa.Table.from_pylist(rows) if _is_rows(rows) else rows for name, rows in frames.items()}
    if isinstance(frames, Mapping) and all(map(_is_frame, frames.values())):
        return {
            known_name(name, known, argument, "the model"): as_table(frame, argument) for name, frame in frames.items()
        }
    if len(known) > 1 and not default:
        raise InputError(f"`{argument}` must be a dict of data frames, by these names: {', '.join(known)}.")
    return {default or known[0]: as_table(frames, argument)}


def _is_rows(value: Any) -> bool:
    """Returns whether it is a list of dicts with the same keys, as a request to the server has."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(row, dict) and row.keys() == value[0].keys() for row in value)


def _is_frame(value: Any) -> bool:
    """A dict may also be one frame, as its columns by name."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
