"""Each aggregator's two forms agree, on any workers and parts, and honour weights or say that they cannot."""

import numpy as np
import pytest
import torch

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.io.storage import Folder
from pipeline.config.registry import AGGREGATORS, resolve
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.inference import full_block
from pipeline.inference.full_block import FullBlock, stable_sample
from pipeline.inference.saved_model import load_saved_model
from pipeline.inference.scratch import Scratch
from pipeline.nn.layer import InFeats
from pipeline.runtime.block import Block
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.samplers import KeyedSampler, SamplerChoice
from pipeline.stores.adjacency import EDGES_AT_ONCE
from pipeline.stores.book import PartitionBook
from pipeline.stores.opening import open_store
from pipeline.stores.view import View
from pipeline.stores.worker import Worker
from tests.pipeline.helpers import Sample, adjacency_of, assert_same_weights, batch_of, embed, ragged, train, weights
from tests.worker_group import on_worker_group

ORDERLESS = [name for name in AGGREGATORS if not resolve(AGGREGATORS, name).depends_on_order]


def sampled_embeddings(graph, model, sampler):
    """All nodes through the form that training uses, by id."""
    worker = Worker(Graph.open(Folder(graph)), WorkerSettings(device="cpu"))
    loaded = load_saved_model(Folder(model), ModelManifest.read(Folder(model)))
    store = open_store(worker, View(), loaded.encoders, SamplerChoice(sampler, "").new_sampler, torch.float32)
    nodes = torch.from_numpy(worker.graph.nodes.read_column("id").to_numpy().argsort())
    return loaded(loaded.layers.loader(store).load(batch_of(nodes))).detach().numpy()


@pytest.mark.parametrize("features", [9, 41])
@pytest.mark.parametrize(
    ("aggregator", "weighted"),
    [(name, False) for name in ORDERLESS] + [(name, True) for name in ("mean", "gcn", "meanpool")],
)
def test_fanouts_above_the_top_degree_give_whole_graph_inference(tmp_path, monkeypatch, aggregator, weighted, features):
    monkeypatch.setitem(full_block._CHUNK_VALUES, "cpu", 1024)
    monkeypatch.setitem(EDGES_AT_ONCE, "cpu", 256)
    sample, model = Sample(features=features), tmp_path / "model"
    sample.src[:280], sample.dst[:280] = np.arange(280), 0
    sample.weights = np.random.default_rng(0).integers(0, 4, len(sample.src)) if weighted else None
    graph = sample.partition(tmp_path)
    train(graph, model, aggregator=aggregator, fanouts="1000,1000")
    whole = embed(graph, model, tmp_path / "out")["embedding"]
    for sampler in ("dgl", "keyed"):
        np.testing.assert_allclose(sampled_embeddings(graph, model, sampler), whole, atol=1e-5, equal_nan=False)
    if aggregator in ("gcn", "pool") and not weighted:
        np.testing.assert_allclose(whole, sample.formula(model), atol=1e-4)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_only_a_layer_that_says_so_minds_the_order_of_neighbours(aggregator):
    torch.manual_seed(0)
    layer, h = resolve(AGGREGATORS, aggregator)(InFeats(7, 7), TrainSettings(dim=8)), torch.randn(50, 7)
    block = Block(torch.randint(50, (12, 6)), torch.arange(12) % 7)
    shuffled = block.shuffle(torch.arange(12), torch.tensor(1))
    assert torch.allclose(layer(h, h[:12], block), layer(h, h[:12], shuffled), atol=1e-5) == (aggregator in ORDERLESS)


@pytest.mark.parametrize("aggregator", ORDERLESS)
@pytest.mark.parametrize("width", [5, 12])
@torch.no_grad()
def test_sources_and_destinations_may_be_different_nodes(tmp_path, aggregator, width):
    """Against the same layer on one table that holds both, and in both of the layer's forms."""
    torch.manual_seed(0)
    layer = resolve(AGGREGATORS, aggregator)(InFeats(width, width), TrainSettings(dim=8))
    h_src, h_dst, edges = torch.randn(40, width), torch.randn(40, width), adjacency_of(ragged(40))
    block = KeyedSampler(edges)(torch.arange(40), 39, torch.tensor(0))
    both = torch.cat([h_dst, h_src])
    expected = layer(both, both[:40], Block(block.index + 40, block.counts))
    torch.testing.assert_close(layer(h_src, h_dst, block), expected)
    book, cpu = PartitionBook([range(40)], ProcessGroup()), torch.device("cpu")
    inference = FullBlock(edges, book, Scratch(tmp_path, 2**30, cpu), cpu, [width], None)
    torch.testing.assert_close(layer.infer(h_src, h_dst, inference, 39)(slice(0, 40)), expected)


def test_attention_is_one_head_of_gat():
    from torch_geometric.nn import GATConv

    torch.manual_seed(0)
    layer, h = resolve(AGGREGATORS, "attention")(InFeats(7, 7), TrainSettings(dim=7)), torch.randn(50, 7)
    block, gat = (
        Block(torch.randint(50, (12, 6)), torch.arange(12) % 7),
        GATConv(7, 7, add_self_loops=False, bias=False),
    )
    as_src, as_dst = layer.fc_score.weight.view(2, 1, 1, 7)
    gat.load_state_dict({"lin.weight": torch.eye(7), "att_src": as_src, "att_dst": as_dst})
    attended = gat(h, torch.stack([block.index[block.mask()], block.mask().nonzero()[:, 0]]))[:12]
    torch.testing.assert_close(layer(h, h[:12], block), layer.fc_self(h[:12]) + layer.fc_neigh(attended))


@pytest.mark.slow
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_workers_and_parts_change_nothing(graph, tmp_path, aggregator):
    settings = {"aggregator": aggregator, "sampler": "keyed", "batch_size": 89, "fanouts": "4,3", "lstm_dim": 8}
    one = train(graph, model := tmp_path / "one", **settings)
    train(graph, tmp_path / "again", **settings)
    assert_same_weights(model, tmp_path / "again")
    vectors = embed(graph, model, tmp_path / "out")["embedding"]
    with on_worker_group(2):
        assert train(graph, tmp_path / "two", **settings)["losses"] == pytest.approx(one["losses"], abs=1e-4)
        for parts in (1, 3):
            other = Sample().partition(tmp_path / f"{parts}", parts=parts)
            np.testing.assert_allclose(embed(other, model, tmp_path / f"out-{parts}")["embedding"], vectors, atol=1e-5)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_no_edges_and_an_empty_share(tmp_path, aggregator):
    sample = Sample(edges=0)
    graph = sample.partition(tmp_path, parts=1)
    with on_worker_group(2):
        train(graph, tmp_path / "model", aggregator=aggregator, batch_size=int((sample.split == "train").sum()) - 1)
        assert np.isfinite(embed(graph, tmp_path / "model", tmp_path / "out")["embedding"]).all()


def test_lstm_inference_reads_what_training_would_where_order_cannot_matter(tmp_path):
    sample = Sample(edges=290)
    sample.dst, sample.directed = np.arange(290), True
    graph = sample.partition(tmp_path)
    train(graph, model := tmp_path / "model", aggregator="lstm")
    whole = embed(graph, model, tmp_path / "out")["embedding"]
    np.testing.assert_allclose(sampled_embeddings(graph, model, "keyed"), whole, atol=1e-5)


def test_a_stable_sample_is_uniform_and_goes_by_id_hashes_alone():
    keys = torch.randint(2**62, (2000,), generator=torch.Generator().manual_seed(0))

    def sample(neighbours, keys):
        graph = adjacency_of([neighbours] * 2000)
        edges = [(slice(None), torch.repeat_interleave(graph.degrees()), keys[graph.indices])]
        return stable_sample(graph, slice(0, 2000), edges, keys, 5).index

    index = sample(range(200), keys)
    assert all(len(set(row)) == 5 for row in index.tolist())
    assert (index.flatten().bincount(minlength=200) - 50).abs().max() < 35  # five standard deviations
    assert torch.equal(1999 - sample(range(1800, 2000), keys.flip(0)).flip(0), index)


def test_weights_make_a_weighted_mean_and_repeats_add_theirs(tmp_path):
    sample = Sample()
    sample.src[:200], sample.dst[:200] = sample.dst[200:400], sample.src[200:400]
    sample.weights = np.random.default_rng(0).random(len(sample.src))
    graph = sample.partition(tmp_path)
    train(graph, model := tmp_path / "model", fanouts="3")
    matrix = np.zeros((300, 300))
    np.add.at(matrix, (sample.dst, sample.src), sample.weights * (sample.src != sample.dst))
    matrix += matrix.T
    w = {name.removeprefix("layers.0."): tensor.numpy() for name, tensor in weights(model).items()}
    x = (sample.x - w["input.mean"]) / w["input.scale"]
    mean = matrix @ x / matrix.sum(1, keepdims=True).clip(min=1e-30)
    z = x @ w["fc_self.weight"].T + w["fc_self.bias"] + mean @ w["fc_neigh.weight"].T
    written = embed(graph, model, tmp_path / "out")["embedding"]
    np.testing.assert_allclose(written, z / np.linalg.norm(z, axis=1, keepdims=True), atol=1e-5)
    for aggregator in ("pool", "lstm", "attention"):
        with pytest.raises(sagepipe.InputError, match=f"{aggregator} cannot use the edge weights.*mean, gcn, meanpool"):
            train(graph, tmp_path / aggregator, aggregator=aggregator)


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_negative_and_missing_weights_are_refused(tmp_path, bad):
    sample = Sample()
    sample.weights = np.where(np.arange(len(sample.src)) == 6, bad, 1.0)
    with pytest.raises(sagepipe.InputError, match=r"row 7: the weight"):
        sample.partition(tmp_path)
