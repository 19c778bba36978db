"""Inference on several workers, over a part of the graph, and after being cut off."""

import functools

import numpy as np
import pytest
import torch

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NODE_TYPE
from partitioning.io import Folder
from pipeline.config.registry import AGGREGATORS
from pipeline.config.settings import WorkerSettings
from pipeline.config.sizing import Workload
from pipeline.inference import embed as embedding
from pipeline.inference import grid
from pipeline.inference.layerwise import LayerwiseInference
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import HOST, PartitionBook, View, Worker
from pipeline.workflows import train as training
from tests.pipeline.helpers import Sample, adjacency_of, embed, on, train, weights
from tests.worker_group import on_worker_group


def aggregate_on_a_grid(folder, columns, named):
    """Compares with a dense product, where workers own 1,500, 0, 1,100 and 400 nodes. Returns the bytes sent."""
    group, random = ProcessGroup(), np.random.default_rng(0)
    book = PartitionBook([range(1500), range(1500, 1500), range(1500, 2600), range(2600, 3000)], group)
    whole = adjacency_of([random.choice(3000, node % 3, replace=False).tolist() for node in range(3000)])
    own, rows = whole.slice(book.own_span), slice(book.own_span.start, book.own_span.stop)
    edge_weights = torch.from_numpy(random.random(len(whole.indices), np.float32))
    dense = torch.zeros(3000, 3000)
    dense[torch.repeat_interleave(whole.degrees()), whole.indices] = edge_weights
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workload, "grid_columns", lambda *_: columns)
        patch.setattr(Workload, "names_few_rows", lambda *_: named)
        patch.setattr(grid, "_COPIED_BYTES", 3000)
        placed = grid.Grid(own, book, Scratch(folder, 1000, HOST), [])
        for width in (1, 37):
            table = torch.from_numpy(random.standard_normal((3000, width), np.float32))
            sums = placed.aggregate(
                table[rows], edge_weights[whole.indptr[rows.start] : whole.indptr[rows.stop]], "sum"
            )
            torch.testing.assert_close(sums, (dense @ table)[rows])
        largest = torch.stack([table[row > 0].relu().amax(0) if row.any() else table[0] * 0 for row in dense])
        torch.testing.assert_close(placed.aggregate(table[rows], None, "max"), largest[rows])
    return group.total(group.bytes_sent)


@pytest.mark.slow
def test_every_grid_gives_the_dense_product_and_columns_or_naming_send_less(tmp_path):
    with on_worker_group(4) as group:
        sent = {
            way: group.run(functools.partial(aggregate_on_a_grid, tmp_path, *way))[0]
            for way in [(1, False), (2, False), (1, True), (2, True)]
        }
    assert sent[1, True] < sent[1, False] / 2 < sent[2, False] < 0.75 * sent[1, False]


@pytest.mark.parametrize("aggregator", ["gcn", "pool", "attention"])
def test_four_workers_on_a_grid_embed_as_one(tmp_path, aggregator):
    sample = Sample(edges=2000, features=30)
    sample.weights = np.arange(2000) % 5 if aggregator == "gcn" else None
    graph, model = sample.partition(tmp_path), tmp_path / "model"
    assert Workload.of(Graph.open(Folder(graph))).grid_columns(4, [30, 64]) == 2
    train(graph, model, aggregator=aggregator, dim=64)
    one = embed(graph, model, tmp_path / "one")["embedding"]
    with on_worker_group(4):
        np.testing.assert_allclose(embed(graph, model, tmp_path / "four")["embedding"], one, atol=1e-5)


@torch.no_grad()
def embed_every_hundredth(graph, model):
    """The ids and embeddings of this worker's, and how many rows each of its layers read."""
    worker = Worker(Graph.open(Folder(graph)), WorkerSettings(device="cpu", store="partitioned"))
    loaded, nodes = load_saved_model(Folder(model), ModelManifest.read(Folder(model))), worker.graph.nodes
    wanted = torch.tensor([node for node in worker.books[nodes.type].own_span if node % 100 == 0])
    inference = LayerwiseInference.for_worker(worker, loaded, View(), "auto", {NODE_TYPE: wanted})
    assert torch.equal(inference.output_nodes[NODE_TYPE], wanted)
    z = inference.run()[NODE_TYPE](slice(0, len(wanted)))
    return (
        nodes.take(wanted.numpy(), "id").to_numpy(),
        z.numpy(),
        [len(hop.src_rows[NODE_TYPE]) for hop in inference.hops],
    )


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_a_few_nodes_take_only_their_neighbourhood_and_are_exact(tmp_path, aggregator):
    sample = Sample(nodes=3000, edges=4000)
    sample.weights = 1 + np.arange(4000) % 5 if aggregator == "mean" else None
    graph, model = sample.partition(tmp_path), tmp_path / "model"
    train(graph, model, aggregator=aggregator, epochs=1, lstm_dim=8, fanouts="2,2")
    whole = embed(graph, model, tmp_path / "out")["embedding"]
    with on_worker_group(2) as group:
        ids, vectors, reads = zip(*group.run(functools.partial(embed_every_hundredth, graph, model)), strict=True)
    np.testing.assert_allclose(np.concatenate(vectors), whole[ids := np.concatenate(ids)], atol=1e-5)
    edges = sample.dgl_graph()
    for rows in np.sum(reads, 0)[::-1]:
        ids = np.union1d(ids, edges.in_edges(torch.from_numpy(ids))[0])
        assert rows == len(ids) < 1000


@pytest.mark.parametrize(("workers", "damaged", "resumed"), [(1, False, 2), (2, False, 2), (1, True, 1)])
def test_a_resumed_embed_computes_no_finished_layer_again(graph, tmp_path, said, workers, damaged, resumed):
    train(graph, model := tmp_path / "model", fanouts="2,2,2")
    unbroken = embed(graph, model, tmp_path / "unbroken")["embedding"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(embedding, "pending_columns", lambda *_: 1 / 0)
        embed(graph, model, tmp_path / "out")
    if damaged:
        (file,) = (tmp_path / "out").rglob("layer-2-node-00001")
        file.write_bytes(bytes(file.stat().st_size))
    run_layer, depths = LayerwiseInference._run_layer, []
    with on(workers), pytest.MonkeyPatch.context() as patch:
        patch.setattr(LayerwiseInference, "_run_layer", lambda *given: depths.append(given[1]) or run_layer(*given))
        vectors = embed(graph, model, tmp_path / "out")["embedding"]
    assert f"Resuming after layer {resumed}." in said.text
    assert workers > 1 or depths == list(range(resumed, 3))
    np.testing.assert_allclose(vectors, unbroken, atol=1e-5 * (workers > 1), rtol=0)
    assert not list((tmp_path / "out").rglob("layer-*"))


def test_the_weights_are_written_before_they_are_scored(graph, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "final_scores", lambda *_: 1 / 0)
        train(graph, tmp_path / "model")
    (file,) = (tmp_path / "model").rglob("model.safetensors")
    saved = weights(file.parent)
    saved = {name: tensor.clone() for name, tensor in saved.items()}
    train(graph, tmp_path / "model")
    torch.testing.assert_close(weights(tmp_path / "model"), saved, rtol=0, atol=0)
