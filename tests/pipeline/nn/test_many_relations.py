"""Relations that most nodes have no edge in give the results of padded blocks, for the cost of their edges."""

import numpy as np
import pytest
import torch

import sagepipe
from pipeline.encoders.edge_encoder import EdgeEncoder
from pipeline.nn.edge_inputs import EdgeTerm
from pipeline.nn.graphsage import GraphSAGE
from tests.pipeline.helpers import manifest, train, weights
from tests.pipeline.nn.test_typed_model import formula
from tests.timed import SMALL, Bank
from tests.typed import SIZES, Shop, embed_types
from tests.worker_group import on_worker_group

pytestmark = pytest.mark.slow

STEPS = {"sampler": "keyed", "batch_size": 20, "max_steps": 2, "epochs": 1, "fanouts": "4,3", "dim": 8, "lstm_dim": 4}


def sparse_shop():
    """The shop, with three more relations that have few edges, and one of them just one."""
    shop = Shop()
    random = np.random.default_rng(0)
    for name, src, dst, count in [
        ("sold", "user", "item", 25),
        ("like", "item", "item", 12),
        ("hid", "user", "tag", 1),
    ]:
        sources = random.choice(SIZES[src] // 2, count, replace=False)
        shop.tables[name] = {"src": sources, "dst": SIZES[dst] - 1 - random.integers(8, size=count)}
        shop.schema["edges"][name] = {"path": f"{name}.parquet", "src-type": src, "dst-type": dst}
        shop.schema["edges"][name]["directed"] = src == dst
    return shop


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return sparse_shop().partition(tmp_path_factory.mktemp("shop"), parts=2)


def pad_everything(monkeypatch):
    monkeypatch.setattr(GraphSAGE, "has_many_relations", False)


@pytest.mark.parametrize(
    "settings",
    [
        {"input_dropout": 0.2, "architecture": "residual"},
        {"objective": "link", "relation": "bought"},
        {"aggregator": "gcn", "id_dim": 5},
        {"aggregator": "attention"},
        {"aggregator": "lstm"},
        {"layer": "dgl.nn:GATConv", "layer_options": {"num_heads": 2}},
    ],
    ids=str,
)
def test_training_and_embedding_are_those_of_padded_blocks(shop, tmp_path, monkeypatch, settings):
    layer = settings.get("layer")
    compact = train(shop, tmp_path / "compact", **STEPS | settings)
    vectors = embed_types(shop, tmp_path / "compact", tmp_path / "vectors", layer=layer)
    pad_everything(monkeypatch)
    padded = train(shop, tmp_path / "padded", **STEPS | settings)
    assert compact["losses"] == pytest.approx(padded["losses"], abs=1e-5)
    for name, rows in embed_types(shop, tmp_path / "compact", tmp_path / "expected", layer=layer).items():
        np.testing.assert_allclose(vectors[name], rows, atol=1e-5)


def test_two_workers_with_parts_of_the_graph_give_what_dgl_does(shop, tmp_path):
    settings = STEPS | {"aggregator": "pool", "no_report": False}
    one = train(shop, tmp_path / "one", **settings)
    with on_worker_group(2):
        two = train(shop, tmp_path / "two", store="partitioned", **settings)
        written = embed_types(shop, tmp_path / "one", tmp_path / "vectors")
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-4)
    for kind, ranked in manifest(tmp_path / "one")["importance"].items():
        assert manifest(tmp_path / "two")["importance"][kind] == pytest.approx(ranked, rel=0.01, abs=1e-4)
    for name, rows in formula(sparse_shop(), tmp_path / "one").items():
        np.testing.assert_allclose(written[name], rows, atol=1e-5)


def test_a_timed_model_encodes_few_places_without_an_edge_and_learns_and_explains_the_same(tmp_path, monkeypatch):
    bank = Bank()
    payments = bank.tables.pop("paid")
    entry = bank.schema["edges"].pop("paid")
    for number in range(3):  # each is for other accounts
        bank.tables[f"paid{number}"] = payments[payments["src"] % 3 == number]
        bank.schema["edges"][f"paid{number}"] = entry
    graph, targets = bank.partition(tmp_path, parts=1)
    encoded = []
    edges = []
    forward = EdgeEncoder.forward
    term = EdgeTerm.add_to

    def counting(encoder, edata):
        encoded.append(edata["visible"].numel())
        return forward(encoder, edata)

    def counting_edges(edge_term, terms, h_dst, neighbours):
        edges.append(int(neighbours.block.counts.sum()))
        return term(edge_term, terms, h_dst, neighbours)

    def run(name):
        encoded.clear()
        edges.clear()
        settings = SMALL | {"fanouts": "30,30", "max_steps": 2, "batch_size": 8}
        result = sagepipe.train(graph=graph, targets=targets, out=tmp_path / name, **settings)
        places_per_edge = sum(encoded) / sum(edges)
        reasons = sagepipe.explain(7, graph=graph, model=tmp_path / "compact", at="2025-01-20", top=5)
        return result["losses"], reasons, places_per_edge

    monkeypatch.setattr(EdgeEncoder, "forward", counting)
    monkeypatch.setattr(EdgeTerm, "add_to", counting_edges)
    losses, reasons, places = run("compact")
    pad_everything(monkeypatch)
    padded_losses, padded_reasons, padded_places = run("padded")
    assert places < 1.5 < padded_places
    assert losses == pytest.approx(padded_losses, abs=1e-5)
    torch.testing.assert_close(weights(tmp_path / "compact"), weights(tmp_path / "padded"), atol=2e-3, rtol=0)
    for kind in ("features", "neighbour_features", "neighbours"):
        assert reasons[kind]
        for found, expected in zip(reasons[kind], padded_reasons[kind], strict=True):
            assert found == pytest.approx(expected, abs=1e-4)
