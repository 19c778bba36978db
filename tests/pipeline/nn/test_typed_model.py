"""A typed model is DGL's `HeteroGraphConv` over `SAGEConv`, on any workers, store and sampler."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import sagepipe
from partitioning.formats.id_hashes import mix
from pipeline.stores.replicated import ReplicatedStore
from tests.pipeline.helpers import manifest, train, weights
from tests.typed import SIZES, Shop, embed_types
from tests.worker_group import on_worker_group


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop().partition(tmp_path_factory.mktemp("shop"))


def id_vectors(model, node_type):
    """By id, as docs/formats.md says they are stored."""
    files = [load_file(path) for path in (model / "ids" / node_type).iterdir()]
    rows = {key: row for file in files for key, row in zip(file["id_hashes"].tolist(), file["vectors"], strict=True)}
    return torch.stack([rows[key] for key in mix(np.arange(SIZES[node_type], dtype=np.uint64)).view(np.int64).tolist()])


@torch.no_grad()
def formula(shop, model):
    dgl, tensors, settings, graph = sagepipe.import_dgl(), weights(model), manifest(model)["settings"], shop.dgl_graph()
    h = {name: id_vectors(model, name) for name in ("user", "tag")}
    h["item"] = (torch.from_numpy(shop.tables["item"]["features"]) - tensors["input.item.mean"]) / tensors[
        "input.item.scale"
    ]
    if settings["objective"] == "link":
        h["item"] = torch.cat([h["item"], id_vectors(model, "item")], 1)
    for depth in range(count := len(settings["fanouts"])):
        layers = {}
        for src, relation, dst in graph.canonical_etypes:
            layers[relation] = dgl.nn.SAGEConv(
                (h[src].shape[1], h[dst].shape[1]), settings["dim"], settings["aggregator"]
            )
            prefix = f"layers.{depth}.{src}:{relation}:{dst}."
            layers[relation].load_state_dict(
                {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            )
        outputs = dgl.nn.HeteroGraphConv(layers, "sum")(graph, h)
        h = {name: F.normalize(rows if depth == count - 1 else rows.relu()) for name, rows in outputs.items()}
    return h


@pytest.mark.parametrize(
    "settings", [{}, {"aggregator": "pool", "id_dim": 7}, {"objective": "link", "fanouts": "4,3,2"}], ids=str
)
def test_embeddings_are_those_of_dgls_layers(shop, tmp_path, settings):
    train(shop, model := tmp_path / "model", **settings)
    expected, written = formula(Shop(), model), embed_types(shop, model, tmp_path / "out")
    torch.testing.assert_close(
        {name: torch.tensor(rows) for name, rows in written.items()}, expected, atol=1e-5, rtol=0
    )
    features, ids = (
        {"item": torch.from_numpy(Shop().tables["item"]["features"])},
        {name: torch.arange(size) for name, size in SIZES.items()},
    )
    torch.testing.assert_close(sagepipe.load_model(model).to_dgl()(Shop().dgl_graph(), features, ids=ids), expected)


CASES = [{"aggregator": name} for name in ("mean", "meanpool", "lstm", "attention")]
CASES += [{"aggregator": "gcn", "id_dim": 5}, {"layer": "dgl.nn:GATConv", "layer_options": {"num_heads": 2}}]
CASES += [{"objective": "link", "id_embeddings": "on"}, {"objective": "link", "relation": "follows", "fanouts": "3,2"}]
CASES += [{"objective": "unsupervised", "walk_loss": "paper"}, {"objective": "both", "relation": "has"}]
CASES += [{"id_embeddings": "off", "inductive": True, "relation_fanouts": {"bought": [2, 1], "rev_has": [1, 3]}}]


@pytest.mark.slow
@pytest.mark.parametrize("settings", CASES, ids=str)
def test_several_workers_and_both_stores_give_what_one_does(shop, tmp_path, settings):
    store = ["partitioned", "replicated"][CASES.index(settings) in (0, 9)]
    settings = {"sampler": "keyed", "batch_size": 53, "max_steps": 3, "fanouts": "4,3", "lstm_dim": 8} | settings
    settings["no_report"] = settings.get("objective") != "link"  # The baselines of links come with the report.
    one, named = train(shop, model := tmp_path / "one", **settings), {"layer": settings.get("layer")}
    whole = embed_types(shop, model, tmp_path / "whole", **named)
    with on_worker_group(2):
        two = train(shop, tmp_path / "two", store=store, **settings)
        parted = embed_types(shop, model, tmp_path / "parted", **named)
    assert two["losses"] == pytest.approx(one["losses"], abs=2e-4)
    assert two["test"] == pytest.approx(one["test"], abs=5e-3)
    for name, scores in one["baselines"].items():
        assert two["baselines"][name] == pytest.approx(scores, abs=1e-3)
    for name in SIZES:
        np.testing.assert_allclose(parted[name], whole[name], atol=1e-5)
        some = embed_types(shop, model, tmp_path / f"some-{name}", only="1,7", type=name, **named)
        assert list(some) == [name]
        np.testing.assert_allclose(some[name], whole[name][[1, 7]], atol=1e-5)


def test_dgls_sampler_draws_what_ours_does_where_every_neighbour_is_taken(shop, tmp_path):
    ours, theirs = (train(shop, tmp_path / name, sampler=name, fanouts="60,60") for name in ("keyed", "dgl"))
    assert theirs["losses"] == pytest.approx(ours["losses"], abs=1e-4)


def test_a_relations_own_fanouts_bound_its_sample(shop, tmp_path, monkeypatch):
    sample, widths = ReplicatedStore.sample, {}

    def noting(store, edge_type, *given, **named):
        block = sample(store, edge_type, *given, **named)
        widths.setdefault(edge_type[1], set()).add(block.index.shape[1])
        return block

    monkeypatch.setattr(ReplicatedStore, "sample", noting)
    train(shop, tmp_path / "model", fanouts="2,2", relation_fanouts="{bought: [5, 3], rev_bought: [4, 1]}")
    assert widths == {"bought": {5, 3}, "rev_bought": {4}, "follows": {2}, "has": {2}, "rev_has": {2}}


def test_labels_are_learnt_through_types_without_features_and_predicted_for_their_own_type(shop, tmp_path):
    result = train(shop, model := tmp_path / "model", epochs=40, no_report=False)
    assert result["test"]["micro_f1"] > 0.85
    assert "user (bought)" in (model / "report.html").read_text()
    sagepipe.embed(graph=shop, model=model, out=(out := tmp_path / "out"), predictions=True, types="item,tag")
    columns = {path.name: pq.read_table(path).column_names for path in out.glob("type=*")}
    assert columns == {
        "type=item": ["id", "embedding", "prediction", "probabilities", "split"],
        "type=tag": ["id", "embedding"],
    }
    scores = sagepipe.evaluate(graph=shop, embeddings=out, deepwalk=True)["scores"]
    assert min(scores[name]["micro_f1"] for name in ("predictions", "embeddings", "deepwalk")) > 0.8
    assert scores["raw_features"]["micro_f1"] < 0.6
    assert sagepipe.info(out, verify=True)["types"] == {"item": 120, "tag": 12}


@pytest.mark.parametrize("method", ["metis", "propagation"])
def test_the_cut_changes_no_embedding(shop, tmp_path, method):
    train(shop, model := tmp_path / "model")
    cut = Shop().partition(tmp_path, method=method, parts=4)
    assert manifest(cut)["cut"] < 0.6
    expected = embed_types(shop, model, tmp_path / "hashed")
    for name, rows in embed_types(cut, model, tmp_path / "cut").items():
        np.testing.assert_allclose(rows, expected[name], atol=1e-5)
