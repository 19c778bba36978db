"""`TrainedModel.embed`: a few data frames become a temporary graph, by the code of `partition`, and are embedded."""

import functools
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from jobs.commands.embed import EmbedSettings
from partitioning.build.partition import build_graph
from partitioning.build.plan import BuildPlan, InputTables
from partitioning.formats.embeddings import as_lists
from partitioning.formats.graph import ID_HASH, Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType, choose_type, known_name
from partitioning.io import Folder, InputError, PartitionSettings
from partitioning.io.machine import machine_memory
from partitioning.io.settings import TableSettings
from partitioning.tables.frames import as_table
from partitioning.tables.schema import Schema, Source
from pipeline.inference.id_files import read_id_vectors
from pipeline.inference.scratch import Scratch
from pipeline.inference.spec import check_fit
from pipeline.inference.subgraph import Subgraph
from pipeline.inference.writing import head_outputs, prediction_columns
from pipeline.nn.model import Model
from pipeline.settings import CacheSettings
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
        return functools.partial(read_id_vectors, self.folder, self.manifest, files={})


@torch.no_grad()
def embed_frames(served: ServedModel, nodes: Any, edges: Any, node_type: NodeType | None, at: Any) -> pa.Table:
    """Returns a row for each node of one type, in the order of its frame if it has one."""
    manifest, model = served.manifest, served.model
    name = choose_type(node_type or manifest.target_type, list(manifest.node_types), "type", served.folder)
    of_nodes, of_edges = (
        _by_name(nodes, list(manifest.node_types), "nodes"),
        _by_name(edges, list(manifest.relations), "edges"),
    )
    if not of_nodes and not of_edges:
        raise InputError("Give `nodes`, `edges` or both.")
    folder = Folder(tempfile.mkdtemp(prefix="sagepipe-"))
    try:
        graph = _graph(folder, manifest, of_nodes, of_edges)
        check_fit(graph, served.folder, manifest)
        node_set, time = graph.node_sets[name], EmbedSettings(at=at).time_in(graph)
        every = np.arange(node_set.num_nodes)
        z = Subgraph.around({name: every}, graph, model, served.id_vectors, served.scratch, time).embed(
            name, every, HOST
        )
        stored = pa.concat_tables(node_set.read(shard, ["id", ID_HASH]) for shard in node_set.shards)
    except InputError as error:
        found = str(error).replace(f"{folder}/tables/", "").replace(".parquet", "").replace(f" {folder}/graph", "")
        raise InputError(
            f"{found} (Those flags are the model's own: mend the frames.)" if "--" in found else found
        ) from None
    finally:
        shutil.rmtree(folder.url)
    columns = {"id": stored["id"], "embedding": as_lists(z.numpy())}
    if model.head and name == manifest.target_type:
        columns |= prediction_columns(manifest, head_outputs(manifest, model.head, z).numpy())
    table, id_column = pa.table(columns), manifest.node_types[name].tables.id_column
    if name not in of_nodes or id_column not in of_nodes[name].column_names:
        return table
    given = of_nodes[name][id_column].combine_chunks().cast(stored["id"].type)
    return table.take(np.searchsorted(stored[ID_HASH].to_numpy(), hash_ids(given)))


def _by_name(frames: Any, known: list[str], argument: str) -> dict[str, pa.Table]:
    if isinstance(frames, Mapping) and all(
        hasattr(each, "__arrow_c_stream__") and hasattr(each, "columns") for each in frames.values()
    ):
        return {
            known_name(name, known, argument, "the model"): as_table(each, argument) for name, each in frames.items()
        }
    if frames is not None and len(known) > 1:
        raise InputError(f"`{argument}` must be a dict of data frames, by these names: {', '.join(known)}.")
    return {} if frames is None else {known[0]: as_table(frames, argument)}


def _graph(folder: Folder, manifest: ModelManifest, nodes: dict[str, pa.Table], edges: dict[str, pa.Table]) -> Graph:
    """Partitions the frames as the model's tables were. An edge that names an unknown node is refused."""

    def saved(kind: str, name: str, table: pa.Table) -> list[str]:
        with folder.writing(file := f"tables/{kind}{f'.{name}' * manifest.typed}.parquet") as path:
            pq.write_table(table, path, compression="none", write_statistics=False)
        return [folder.url_of(file)]

    unread: dict[str, Any] = {} if manifest.settings.get("label_inputs") else {"label_column": "", "split_column": ""}
    node_sources = {}
    for name, schema in manifest.node_types.items():
        settings = replace(schema.tables, **unread)
        urls = saved("nodes", name, _needed_columns(nodes[name], settings)) if name in nodes else []
        node_sources[name] = Source(urls, settings)
    edge_sources = {
        name: Source(
            saved("edges", name, edges[name] if name in edges else _no_edges(manifest, name)),
            replace(relation.tables, edge_split_column=None, max_dangling=0),
        )
        for name, relation in manifest.relations.items()
    }
    inputs = InputTables.find(Schema(manifest.typed, node_sources, edge_sources))
    plan = BuildPlan.of(inputs, PartitionSettings(parts=1), manifest)
    return Graph(folder / "graph", build_graph(plan, folder / "graph", lambda tasks: (task() for task in tasks)))


def _needed_columns(table: pa.Table, settings: TableSettings) -> pa.Table:
    """Drops the columns that the model does not read, so that nothing warns of them."""
    named = [settings.id_column, *(settings.feature_columns or ()), *settings.categorical_columns]
    if settings.label_column or any(map(str.isdigit, named)) or settings.id_column not in table.column_names:
        return table
    return table.select([name for name in table.column_names if name.casefold() in map(str.casefold, named)])


def _no_edges(manifest: ModelManifest, name: str) -> pa.Table:
    relation = manifest.relations[name]
    if relation.has_inputs or relation.tables.weight_column:
        raise InputError(
            f"The model needs `edges`{f' of {name}' * manifest.typed}. Give a frame, be it one with no rows."
        )
    return pa.table(dict.fromkeys([relation.tables.src_column, relation.tables.dst_column], pa.array([], pa.string())))
