"""`TrainedModel.embed`: a few data frames become a temporary graph, by the code of `partition`, and are embedded."""

import functools
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from jobs.commands.blank_frames import no_edges, one_blank_node
from jobs.commands.embed import night_to_align_to
from partitioning.construct.partition import build_graph
from partitioning.construct.plan import BuildPlan, InputTables
from partitioning.formats.embeddings import as_lists
from partitioning.formats.graph import ID_HASH, Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType, choose_type, known_name
from partitioning.io import Folder, InputError, Location, PartitionSettings, listed, log
from partitioning.io.machine import machine_memory
from partitioning.io.settings import TableSettings
from partitioning.tables.frames import as_table
from partitioning.tables.ids import ids_in_frame
from partitioning.tables.schema import Schema, Source
from partitioning.tables.types import is_text
from pipeline.config.clock import on_models_clock
from pipeline.config.embed_spec import check_fit
from pipeline.config.settings import CacheSettings
from pipeline.inference.id_files import SavedIdVectors
from pipeline.inference.local import LocalSource
from pipeline.inference.scratch import Scratch
from pipeline.inference.writing import head_outputs, prediction_columns
from pipeline.nn.model import Model
from pipeline.stores import HOST


@dataclass(frozen=True)
class ServedModel:
    """A loaded model, with what it keeps from one call to the next."""

    folder: Folder
    manifest: ModelManifest
    model: Model

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch(CacheSettings().cache_folder, machine_memory() // 2, HOST)

    @functools.cached_property
    def id_vectors(self) -> Any:
        return SavedIdVectors(self.folder, self.manifest)


@torch.no_grad()
def embed_frames(
    served: ServedModel, nodes: Any, edges: Any, node_type: NodeType | None, at: Any, align_to: Location | None
) -> pa.Table:
    """Returns a row for each node of one type, in the order of its frame if it has one."""
    manifest = served.manifest
    model = served.model
    name = choose_type(node_type or manifest.target_type, list(manifest.node_types), "type", served.folder)
    of_nodes = _by_name(nodes, list(manifest.node_types), "nodes", name)
    of_edges = _by_name(edges, list(manifest.relations), "edges", None)
    for relation, table in of_edges.items():
        of_edges[relation] = _with_both_ends(table, manifest.relations[relation].tables)
    if name not in of_nodes and not any(len(table) for table in of_edges.values()):
        raise InputError("Give `nodes`, `edges` or both.")
    _check_no_edges_are_forgotten(manifest, of_edges)
    time = _time(served, at)
    folder = Folder(tempfile.mkdtemp(prefix="sagepipe-"))
    try:
        graph = _graph(folder, manifest, of_nodes, of_edges)
        check_fit(graph, served.folder, manifest)
        node_set = graph.node_sets[name]
        every = np.arange(node_set.num_nodes)
        source = LocalSource.of_stored(graph, served.id_vectors, served.scratch)
        z = source.subgraph(model, {name: every}, time).embed(name, every, HOST)
        stored = pa.concat_tables(node_set.read(shard, ["id", ID_HASH]) for shard in node_set.shards)
    except InputError as error:
        found = str(error).replace(f"{folder}/tables/", "").replace(".parquet", "").replace(f" {folder}/graph", "")
        raise InputError(
            f"{found} (Those flags are the model's own: mend the frames.)" if "--" in found else found
        ) from None
    finally:
        shutil.rmtree(folder.url)
    vectors = z.numpy()
    if align_to is not None:
        rotations = night_to_align_to(Folder(align_to), served.folder, manifest).rotations()
        vectors = vectors @ rotations[name] if rotations else vectors
    columns = {"id": stored["id"], "embedding": as_lists(vectors)}
    if model.head and name == manifest.target_type:
        columns |= prediction_columns(manifest, head_outputs(manifest, model.head, z).numpy())
    table, id_column = pa.table(columns), manifest.node_types[name].tables.id_column
    if name not in of_nodes or id_column not in of_nodes[name].column_names:
        return table
    given = ids_in_frame(of_nodes[name], id_column, "nodes")
    return table.take(np.searchsorted(stored[ID_HASH].to_numpy(), hash_ids(given)))


def _time(served: ServedModel, at: Any) -> float | None:
    """Returns `at` as the model takes it. The frames cannot stand in for it, as each call would have its own now."""
    timeline = served.manifest.timeline
    if not timeline:
        if at is not None:
            raise InputError(f"`at` needs times, and {served.folder} was trained without. Leave it out.")
        return None
    if at is None:
        raise InputError(
            f"{served.folder} reads how long ago things happened, so it needs the time at which you ask. Give `at`, as "
            f"in at='{timeline.show(timeline.latest)}'."
        )
    return on_models_clock(timeline.parse(str(at), "at", served.folder), served.manifest, None)


def _check_no_edges_are_forgotten(manifest: ModelManifest, given: dict[str, pa.Table]) -> None:
    """A model that uses time knows nodes from before their first edge. For any other, a lack of edges must be meant."""
    missing = [name for name in manifest.relations if name not in given]
    if missing and not manifest.timeline:
        which = f" of {listed(missing)}" if manifest.typed else ""
        raise InputError(
            f"A node's embedding depends on its neighbours, so the model needs `edges`{which}. If these nodes have "
            "none, give a frame with no rows."
        )


def _with_both_ends(edges: pa.Table, settings: TableSettings) -> pa.Table:
    """Drops the rows that have no id at one end, such as guests' orders. Training and nights never see those either."""
    kept = edges
    for column in (settings.src_column, settings.dst_column):
        if column in kept.column_names:
            kept = kept.filter(pc.is_valid(ids_in_frame(kept, column, "edges")))
    if len(kept) < len(edges):
        log.warning(f"{len(edges) - len(kept):,} of {len(edges):,} edge rows have no id at one end. They are dropped.")
    return kept


def _by_name(frames: Any, known: list[str], argument: str, default: str | None) -> dict[str, pa.Table]:
    """Returns frames by their node type or relation. A single one is of the `default`, or of the only one `known`."""
    if isinstance(frames, Mapping) and all(
        hasattr(each, "__arrow_c_stream__") and hasattr(each, "columns") for each in frames.values()
    ):
        return {
            known_name(name, known, argument, "the model"): as_table(each, argument) for name, each in frames.items()
        }
    if frames is not None and len(known) > 1 and not default:
        raise InputError(f"`{argument}` must be a dict of data frames, by these names: {', '.join(known)}.")
    return {} if frames is None else {default or known[0]: as_table(frames, argument)}


def _graph(folder: Folder, manifest: ModelManifest, nodes: dict[str, pa.Table], edges: dict[str, pa.Table]) -> Graph:
    """Partitions the frames as the model's tables were. An edge that names an unknown node is refused."""

    def saved(kind: str, name: str, table: pa.Table) -> list[str]:
        with folder.writing(file := f"tables/{kind}{f'.{name}' * manifest.typed}.parquet") as path:
            pq.write_table(table, path, compression="none", write_statistics=False)
        return [folder.url_of(file)]

    unread: dict[str, Any] = {} if manifest.settings.get("label_inputs") else {"label_column": "", "split_column": ""}
    edges = {name: table for name, table in edges.items() if len(table)}
    node_sources = {}
    for name, schema in manifest.node_types.items():
        settings = replace(schema.tables, **unread)
        table = _node_frame(manifest, name, nodes.get(name), edges)
        urls = [] if table is None else saved("nodes", name, _needed_columns(table, settings))
        node_sources[name] = Source(urls, settings)
    edge_sources = {
        name: Source(
            saved("edges", name, edges[name] if name in edges else no_edges(manifest, name)),
            replace(relation.tables, edge_split_column=None, max_dangling=0),
        )
        for name, relation in manifest.relations.items()
    }
    inputs = InputTables.find(Schema(manifest.typed, node_sources, edge_sources))
    plan = BuildPlan.of(inputs, PartitionSettings(parts=1), manifest)
    return Graph(folder / "graph", build_graph(plan, folder / "graph", lambda tasks: (task() for task in tasks)))


def _needed_columns(table: pa.Table, settings: TableSettings) -> pa.Table:
    """Drops the columns that the model does not read, so that they are not written to disk."""
    named = [settings.id_column, *(settings.feature_columns or ()), *settings.categorical_columns]
    named += filter(None, [settings.node_time_column])
    if settings.label_column or any(map(str.isdigit, named)) or settings.id_column not in table.column_names:
        return table
    return table.select([name for name in table.column_names if name.casefold() in map(str.casefold, named)])


def _node_frame(
    manifest: ModelManifest, node_type: NodeType, given: pa.Table | None, edges: dict[str, pa.Table]
) -> pa.Table | None:
    """Returns the node table of one type, or None if its nodes are just the ends of the `edges`."""
    ends = []
    for name, table in edges.items():
        relation = manifest.relations[name]
        columns = relation.tables.src_column, relation.tables.dst_column
        ends += [(table, column) for column, end in zip(columns, relation.ends, strict=True) if end == node_type]
    if given is None:
        return None if ends else one_blank_node(manifest, node_type)
    id_column = manifest.node_types[node_type].tables.id_column
    if manifest.node_types[node_type].column_names or id_column not in given.column_names:
        return given
    # The model had no table of this type, so the frame only adds nodes to those that the edges name.
    ids = [ids_in_frame(given, id_column, "nodes")]
    ids += [ids_in_frame(table, column, "edges") for table, column in ends if column in table.column_names]
    kind = pa.large_string() if any(is_text(column.type) for column in ids) else ids[0].type
    return pa.table({id_column: pa.chunked_array([column.cast(kind) for column in ids]).unique()})
