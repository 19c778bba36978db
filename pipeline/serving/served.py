"""A model over a graph in memory. `sagepipe serve` and `load_model(graph=...)` both ask it."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from partitioning.construct.frame_plans import FramePlans
from partitioning.construct.linked_rows import with_links
from partitioning.construct.overlay import Overlay, is_among
from partitioning.formats.embeddings import as_lists
from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.lookup import ResidentGraph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.times import just_after
from partitioning.formats.types import NodeType, choose_type
from partitioning.io import Folder, InputError
from partitioning.io.progress import muted
from partitioning.tables.ids import as_json
from pipeline.config.clock import in_models_zone, on_models_clock
from pipeline.config.settings import CacheSettings, WorkerSettings
from pipeline.encoders.text_model import encode_texts
from pipeline.explanations.explain import explain_node, explain_pair
from pipeline.heads.head import head_of
from pipeline.inference.frames import graph_of_frames
from pipeline.inference.id_files import SavedIdVectors, load_id_tables
from pipeline.inference.layer_tables import LayerTables
from pipeline.inference.local import LocalSource
from pipeline.inference.predictor import Predictor
from pipeline.inference.resident import ResidentSource
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.inference.subgraph_trees import embed_pairs
from pipeline.sampling.query import Query
from pipeline.serving.lists import ListSettings, ServedLists, nearest_nodes
from pipeline.serving.request import Request, id_array, refuse_unknown, time_of_request
from pipeline.stores import Seeds, Worker
from pipeline.tasks.pairs import is_known_by_timed_edges_alone

_NODES_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class ServeSpec:
    """What is served.

    Attributes:
        at: The time as of which all nodes are embedded ahead, if anything depends on time.
        absent: For some types, the sorted nodes that are in no list of similar or recommended ones.
        scores_only_active: Whether a night has scored only the nodes that are active, and all others are `absent`.
        rotations: Lead from the model's space into a root's.
        lists: How to recommend, if the model can.
    """

    graph: Graph
    model_folder: Folder
    model: ModelManifest
    precision: str
    at: float | None
    absent: dict[NodeType, np.ndarray] = field(default_factory=dict)
    scores_only_active: bool = False
    rotations: dict[NodeType, np.ndarray] = field(default_factory=dict)
    lists: ListSettings | None = None


class _Asked(NamedTuple):
    """A request, once it has been read."""

    graph: Overlay  # with its rows
    time: float | None
    node_type: NodeType
    ids: pa.Array
    nodes: np.ndarray  # -1 for an id that the graph lacks


class ServedGraph:
    """Reads all that it needs when it is made. No request changes it, so several threads may predict at once."""

    @torch.no_grad()
    def __init__(self, spec: ServeSpec, cache: CacheSettings) -> None:
        self.spec = spec
        manifest = spec.model
        self._model = load_saved_model(spec.model_folder, manifest).eval()
        self._explained_model = copy.deepcopy(self._model)  # an explanation puts hooks on its modules
        self._id_vectors = SavedIdVectors(spec.model_folder, manifest)
        self._id_vectors.read_all()
        if manifest.text_model:
            encode_texts(manifest.text_model, pa.array(["the first call loads the model"]))

        settings = WorkerSettings(device="cpu", store="partitioned", **cache.values(CacheSettings))
        self._worker = Worker(spec.graph, settings)  # its cache has some of the tables
        self._model.id_tables = load_id_tables(spec.model_folder, manifest, self._worker)
        self._tables = LayerTables.compute(self._worker, self._model, spec.precision, spec.at)
        self._model.id_tables = {}
        self._stored = ResidentGraph(spec.graph)
        self._without_rows = Overlay(self._stored)
        self._plans = FramePlans()
        self._scratch = Scratch.in_memory()
        self._lists = None
        if spec.lists:
            self._lists = ServedLists(spec.lists, self._stored, self._tables, spec.absent, self._worker.cache)
        self._answers: dict[NodeType, pa.RecordBatch] = {}
        for node_type in manifest.node_types:
            embeddings = self._tables.embeddings(node_type)
            # Many classes would take most of the memory.
            has_few_classes = len(manifest.classes or ()) <= embeddings.shape[1]
            if spec.at is None and has_few_classes and embeddings.isfinite().all():
                self._answers[node_type] = pa.record_batch(self._columns(node_type, embeddings))
        self._warm_up()

    def _warm_up(self) -> None:
        """Computes one node again, so that no request waits for kernels to be compiled."""
        node_type = self.spec.model.target_type
        first_node = np.zeros(1, np.int64)
        if self.spec.graph.manifest.timed and self.spec.at is not None:
            self._embed(self._without_rows, node_type, first_node, just_after(self.spec.at))

    @property
    def default_type(self) -> NodeType:
        """The type of `ids` in every kind of request that names none: for a recommender, those who get the lists."""
        if self._lists and not self.spec.model.predicts:
            return self._lists.source_type
        return self.spec.model.target_type

    def example_id(self) -> Any:
        """Returns something that `ids` may hold."""
        manifest = self.spec.model
        if manifest.labelled_relation:
            src_type, dst_type = manifest.relations[manifest.labelled_relation].ends
            return [as_json(self._stored.ids[src_type][0]), as_json(self._stored.ids[dst_type][-1])]
        return as_json(self._stored.ids[self.default_type][0])

    @torch.no_grad()
    def predict(self, request: Request) -> pa.Table:
        """Returns a row for each id or pair, with the columns that `embed --predictions` writes."""
        if request.is_of_pairs:
            sources, destinations = self._read_pairs(request)
            source = self._source(sources.graph)
            embeddings = embed_pairs(self._model, source, sources.nodes, destinations.nodes, sources.time)
            _refuse_infinite(embeddings, sources.ids)
            ends = {"src": sources.ids, "dst": destinations.ids}
            return pa.table(ends | {"embedding": as_lists(embeddings.numpy())} | self._predictions(embeddings))
        asked = self._read(request)
        embeddings = self._embed_asked(asked)
        columns = {"id": asked.ids} | self._columns(asked.node_type, embeddings)
        if self.spec.scores_only_active and asked.node_type == self.spec.model.target_type:
            nodes, is_stored = self._stored.locate(asked.node_type, hash_ids(asked.ids))
            columns["in_night"] = is_stored & ~is_among(nodes, self.spec.absent[asked.node_type])
        return pa.table(columns)

    def look_up(self, request: Request) -> list[dict[str, Any]] | None:
        """Returns the rows of `predict` if they are at hand, as they are for stored nodes where nothing has a time."""
        node_type = request.node_type or self.default_type
        if node_type not in self._answers or request.nodes or request.edges or request.at is not None:
            return None
        if not request.ids or request.is_of_pairs:
            return None
        ids = id_array(request.ids)
        nodes, is_stored = self._stored.locate(node_type, hash_ids(ids))
        if not is_stored.all():
            return None
        answers = self._answers[node_type]
        rows = zip(ids.to_pylist(), nodes.tolist(), strict=True)
        return [{"id": node_id} | answers.slice(node, 1).to_pylist()[0] for node_id, node in rows]

    def _columns(self, node_type: NodeType, embeddings: Tensor) -> dict[str, Any]:
        manifest = self.spec.model
        vectors = embeddings.numpy()
        if self.spec.rotations:
            vectors = vectors @ self.spec.rotations[node_type]
        columns = {"embedding": as_lists(vectors)}
        if manifest.predicts and node_type == manifest.target_type and not manifest.labelled_relation:
            columns |= self._predictions(embeddings)
        return columns

    def _predictions(self, embeddings: Tensor) -> dict[str, Any]:
        head = head_of(self._model)
        return head.columns(head.predict(head(embeddings)).numpy())

    def explain(self, request: Request, top: int) -> list[dict[str, Any]]:
        """Returns what `sagepipe explain` gives, for each id or pair. Only one thread at a time may call it."""
        manifest = self.spec.model
        model = self._explained_model
        graph = self.spec.graph
        if not manifest.predicts:
            raise InputError("The model learnt from no labels, so `ids` have no prediction to explain.")
        rows = []
        if manifest.labelled_relation or request.is_of_pairs:
            sources, destinations = self._read_pairs(request)
            source = self._source(sources.graph)
            for place, pair in enumerate(zip(sources.nodes.tolist(), destinations.nodes.tolist(), strict=True)):
                ids = {"src": as_json(sources.ids[place]), "dst": as_json(destinations.ids[place])}
                rows.append(ids | explain_pair(model, manifest, source, graph, pair, sources.time, top))
            return rows
        asked = self._read(request)
        if asked.node_type != manifest.target_type:
            raise InputError(f"`type` must be '{manifest.target_type}', since the model predicts for no other.")
        self._embed_asked(asked)  # which refuses what `predict` would
        source = self._source(asked.graph)
        for node_id, node in zip(asked.ids, asked.nodes.tolist(), strict=True):
            rows.append({"id": as_json(node_id)} | explain_node(model, manifest, source, graph, node, asked.time, top))
        return rows

    @torch.no_grad()
    def similar(self, request: Request, k: int) -> list[dict[str, Any]]:
        """Returns for each id the `k` stored nodes of its type whose embeddings are nearest to its own."""
        asked = self._read(request)
        self._refuse_earlier_time(request, asked)
        embeddings = self._embed_asked(asked)
        own_nodes, _ = self._stored.locate(asked.node_type, hash_ids(asked.ids))
        _, is_stored = asked.graph.numberings[asked.node_type].to_stored(asked.nodes)
        own_nodes[~is_stored] = -1
        absent = self.spec.absent.get(asked.node_type)
        ids = self._stored.ids[asked.node_type]
        lists = nearest_nodes(embeddings, own_nodes, self._tables.embeddings(asked.node_type), ids, absent, k)
        return [{"id": as_json(node_id), "neighbours": found} for node_id, found in zip(asked.ids, lists, strict=True)]

    @torch.no_grad()
    def recommend(self, request: Request, k: int) -> list[dict[str, Any]]:
        """Returns the best `k` destinations for each id. One that the graph lacks gets what is popular."""
        if not self._lists:
            raise InputError(
                "This model makes no recommendations. Serve one from `run --recommend`, or --objective link."
            )
        src_type = self._lists.source_type
        if request.node_type not in (None, src_type):
            raise InputError(f"`type` must be '{src_type}', since the model recommends to no other.")
        asked = self._read(replace(request, node_type=src_type))
        self._refuse_earlier_time(request, asked)
        is_known = asked.nodes >= 0
        embeddings = torch.zeros(len(asked.ids), self._model.layers.dim)
        if is_known.any():
            known = asked._replace(ids=asked.ids.filter(is_known), nodes=asked.nodes[is_known])
            embeddings[torch.from_numpy(is_known)] = self._embed_asked(known)
        lists = self._lists.top_k(asked.graph, asked.nodes, embeddings, asked.time, k)
        return [{"id": as_json(node_id)} | found for node_id, found in zip(asked.ids, lists, strict=True)]

    def _read(self, request: Request) -> _Asked:
        manifest = self.spec.model
        node_type = choose_type(
            request.node_type or self.default_type, list(manifest.node_types), "`type`", "the graph"
        )
        graph, nodes_of_rows = self._with_rows(request)
        time = self._time(request, graph)
        if request.ids:
            ids = id_array(request.ids)
            return _Asked(graph, time, node_type, ids, graph.find(node_type, hash_ids(ids)))
        if request.ids is not None or not len(request.nodes.get(node_type, ())):
            raise InputError("`ids` names no node. Give at least one id.")
        nodes = nodes_of_rows[node_type]
        return _Asked(graph, time, node_type, graph.own_ids(node_type, nodes), nodes)

    def _read_pairs(self, request: Request) -> tuple[_Asked, _Asked]:
        """Reads a request about pairs, as one about their sources and one about their destinations."""
        manifest = self.spec.model
        if not manifest.labelled_relation:
            raise InputError("`ids` has a list in place of an id. The model predicts for nodes, and not for pairs.")
        if request.node_type is not None:
            raise InputError("The model predicts for edges, whose ends have their types. Leave `type` out.")
        if not request.is_of_pairs:
            raise InputError("The model predicts for edges, so write each of `ids` as [source, destination].")
        ends = list(zip(manifest.relations[manifest.labelled_relation].ends, request.ends(), strict=True))
        graph, _ = self._with_rows(request)
        new_nodes: dict[NodeType, list[Any]] = {}
        for node_type, ids in ends:  # as in `embed --targets`, such an id is a node whose edges are yet to come
            is_new = graph.find(node_type, hash_ids(ids)) < 0
            if is_new.any() and is_known_by_timed_edges_alone(self.spec.graph, node_type):
                new_nodes.setdefault(node_type, []).extend(ids.filter(is_new).to_pylist())
        if new_nodes:
            frames = dict(request.nodes)
            for node_type, new_ids in new_nodes.items():
                if node_type in graph.own_nodes:
                    new_ids += graph.own_ids(node_type, graph.own_nodes[node_type]).to_pylist()
                frames[node_type] = pa.table({manifest.node_types[node_type].tables.id_column: id_array(new_ids)})
            graph, _ = self._with_rows(replace(request, nodes=frames))
        time = self._time(request, graph)
        sources, destinations = (_Asked(graph, time, name, ids, graph.find(name, hash_ids(ids))) for name, ids in ends)
        for asked in (sources, destinations):
            refuse_unknown(asked.ids, asked.nodes, asked.node_type)
        return sources, destinations

    def _with_rows(self, request: Request) -> tuple[Overlay, dict[NodeType, np.ndarray]]:
        if not any(map(len, [*request.nodes.values(), *request.edges.values()])):
            return self._without_rows, {}
        nodes, edges = with_links(self._stored, request.nodes, request.edges)
        with muted():  # notes on how a table was read would come with every request
            return graph_of_frames("of the server", self.spec.model, nodes, edges, self._stored, self._plans)

    def _time(self, request: Request, graph: Overlay) -> float | None:
        timeline = self.spec.graph.manifest.timeline
        if not timeline or self.spec.at is None:
            if request.at is not None:
                raise InputError("`at` needs times, and the graph has none. Leave it out.")
            return None
        timeline = in_models_zone(timeline, self.spec.model)
        if request.at is None:
            time = time_of_request(timeline, graph, self.spec.at)
        else:
            time = timeline.parse(str(request.at), "`at`", "the graph")
        return on_models_clock(time, self.spec.model, timeline)

    def _refuse_earlier_time(self, request: Request, asked: _Asked) -> None:
        """The other nodes' embeddings are as of one time, and would tell an earlier one of its future."""
        timeline = self.spec.graph.manifest.timeline
        if request.at is None or asked.time is None or self.spec.at is None or not timeline:
            return
        if asked.time < self.spec.at:
            shown = timeline.show(self.spec.at)
            raise InputError(f"`at` must not be before {shown}, as of which the other nodes are embedded.")

    def _source(self, graph: Overlay) -> LocalSource:
        return LocalSource(graph, self._id_vectors, self._scratch)

    def _embed_asked(self, asked: _Asked) -> Tensor:
        refuse_unknown(asked.ids, asked.nodes, asked.node_type)
        embeddings = self._embed(asked.graph, asked.node_type, asked.nodes, asked.time)
        _refuse_infinite(embeddings, asked.ids)
        return embeddings

    def _embed(self, graph: Overlay, node_type: NodeType, nodes: np.ndarray, time: float | None) -> Tensor:
        predictor = Predictor(self._model, ResidentSource(self._source(graph), self._tables))
        prediction = predictor.predict(Query((Seeds(node_type, torch.from_numpy(nodes)),), time=time))
        if len(nodes) <= _NODES_AT_ONCE:
            (piece,) = prediction.pieces()
            return piece.embeddings
        starts = range(0, len(nodes), _NODES_AT_ONCE)
        return torch.cat([prediction.embeddings(slice(start, start + _NODES_AT_ONCE)) for start in starts])


def _refuse_infinite(embeddings: Tensor, ids: pa.Array) -> None:
    is_finite = np.isfinite(embeddings.numpy()).all(axis=1)
    if not is_finite.all():
        raise InputError(
            f"The embedding of {ids[int(is_finite.argmin())].as_py()!r} in `ids` is not finite. Features near it are "
            "far outside the range that the model was trained on: check their units."
        )
