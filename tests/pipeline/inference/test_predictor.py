"""Queries of every shape get the same answers from a worker's shards, from several workers and from one process."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder
from pipeline.config.settings import WorkerSettings
from pipeline.inference import full_block
from pipeline.inference.id_files import SavedIdVectors, load_id_tables
from pipeline.inference.local import LocalSource
from pipeline.inference.predictor import Predictor
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.inference.shards import ShardedSource
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Worker
from tests.pipeline.helpers import Sample, weights
from tests.timed import day, embedded
from tests.worker_group import on_worker_group

SOURCES = ["shards", "local"]


def predictor_of(graph, model, source):
    opened = Graph.open(Folder(graph))
    folder = Folder(model)
    manifest = ModelManifest.read(folder)
    loaded = load_saved_model(folder, manifest)
    if source == "local":
        return Predictor(loaded, LocalSource.of_stored(opened, SavedIdVectors(folder, manifest), Scratch.in_memory()))
    worker = Worker(opened, WorkerSettings(device="cpu", store="partitioned"))
    loaded.id_tables = load_id_tables(folder, manifest, worker)
    return Predictor(loaded, ShardedSource(worker))


def embed_ends(graph, model, source, query):
    prediction = predictor_of(graph, model, source).predict(query)
    return [prediction.embeddings(end_index=index).numpy() for index in range(len(query.ends))]


def by_node(graph, node_type, vectors):
    """Puts rows that are in the order of ids from 0 into that of the graph's nodes."""
    return vectors[Graph.open(Folder(graph)).node_sets[node_type].read_column("id").to_numpy()]


def answers_from(source, graph, model, query):
    """Each worker's answer, where all ask the same."""
    if source != "two workers":
        return [embed_ends(graph, model, source, query)]
    with on_worker_group(2) as group:
        return group.run(functools.partial(embed_ends, graph, model, "shards", query))


@pytest.mark.parametrize("source", [*SOURCES, "two workers"])
def test_pairs_may_name_any_nodes_in_any_order(graph, model, source):
    expected = by_node(graph, "node", Sample().formula(model))
    pairs = torch.tensor([[299, 0, 7, 7, 150], [1, 298, 7, 3, 150]])
    query = Query((Seeds("node", pairs[0]), Seeds("node", pairs[1])))
    for ends in answers_from(source, graph, model, query):
        np.testing.assert_allclose(ends, expected[pairs], atol=1e-5)


@pytest.mark.parametrize("source", SOURCES)
def test_pieces_give_each_list_in_order_with_its_columns(graph, model, source, monkeypatch):
    monkeypatch.setitem(full_block._CHUNK_VALUES, "cpu", 32 * 16)
    expected = by_node(graph, "node", Sample().formula(model))
    lists = [torch.arange(300), torch.arange(0), torch.tensor([5, 5, 200]), torch.arange(40, 90, 3)]
    queries = [Query((Seeds("node", nodes, labels=-nodes),)) for nodes in lists]
    prediction = predictor_of(graph, model, source).predict(*queries)
    pieces = list(prediction.pieces())
    for end, nodes in enumerate(lists):
        own = [piece for piece in pieces if piece.end_index == end]
        assert torch.equal(torch.cat([piece.seeds.labels for piece in own]), -nodes)
        np.testing.assert_allclose(torch.cat([piece.embeddings for piece in own]), expected[nodes.numpy()], atol=1e-5)
    np.testing.assert_allclose(prediction.embeddings(slice(20, 120)), expected[20:120], atol=1e-5)
    assert source == "local" or max(len(piece.seeds) for piece in pieces) == 32


def test_outputs_are_the_heads(graph, model):
    predictor = predictor_of(graph, model, "local")
    embeddings = predictor.predict(Query((Seeds("node", torch.arange(300)),))).embeddings()
    outputs = predictor.model.head(embeddings).detach()
    tensors = weights(model)
    expected = Sample().formula(model) @ tensors["head.weight"].numpy().T + tensors["head.bias"].numpy()
    np.testing.assert_allclose(outputs, by_node(graph, "node", expected), atol=1e-5)


@pytest.mark.parametrize("source", [*SOURCES, "two workers"])
def test_one_end_has_its_own_times_and_the_other_that_of_the_query(bank, tmp_path, source):
    graph, _, model = bank
    expected = {}
    for number in (30, 55):
        rows = embedded(graph, model, tmp_path / str(number), at=day(number))
        expected[number] = by_node(graph, "account", np.stack(rows["embedding"]))
    seeds = Seeds("account", torch.tensor([59, 2, 2]))
    times = torch.tensor([day(number).timestamp() for number in (55, 30, 55)], dtype=torch.float64)
    query = Query((replace(seeds, times=times, tree_keys=seeds.nodes), seeds), time=day(30).timestamp())
    for timed, untimed in answers_from(source, graph, model, query):
        np.testing.assert_allclose(timed, [expected[55][59], expected[30][2], expected[55][2]], atol=1e-5)
        np.testing.assert_allclose(untimed, expected[30][[59, 2, 2]], atol=1e-5)


def test_an_edge_that_must_be_left_out_is_never_read_in_silence(graph, model):
    query = Query((Seeds("node", torch.tensor([1])),), exclude=(("node", "edge", "node"),))
    with pytest.raises(ValueError, match="cannot leave out"):
        predictor_of(graph, model, "local").predict(query)
