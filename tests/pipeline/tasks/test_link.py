"""Link prediction: its loss, what it hides, and its scores and baselines against a brute force."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score

import sagepipe
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import Encoding
from partitioning.io.storage import Folder
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.sampling.batches import Batches
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.samplers import SamplerChoice
from pipeline.stores.opening import open_store
from pipeline.stores.worker import Worker
from pipeline.tasks.link import link_task
from tests.graphs import write_tables
from tests.pipeline.helpers import Sample, manifest, on, train
from tests.typed import SIZES, Shop

pytestmark = pytest.mark.slow

LINK = {"objective": "link", "id_embeddings": "on"}


def ranking_scores(scores, known, held_out):
    """Means over the users who have any held-out item."""
    found = []
    for row, skipped, wanted in zip(scores, known, held_out, strict=True):
        if wanted.any():
            row, wanted = row[~skipped], wanted[~skipped]
            hits = wanted[np.argsort(-row, kind="stable")[:20]]
            reciprocal_rank = hits.any() / (hits.argmax() + 1)
            recalls = [hits.sum() / wanted.sum(), hits[:10].sum() / wanted.sum()]
            found.append([*recalls, hits[:10].mean(), ndcg_score([wanted], [row], k=20), reciprocal_rank])
    names = ["recall_at_20", "recall_at_10", "precision_at_10", "ndcg_at_20", "mrr"]
    return dict(zip(names, np.mean(found, axis=0), strict=True))


@pytest.mark.parametrize("workers", [1, 3])
def test_scores_and_baselines_are_those_of_a_brute_force_over_training_edges_alone(tmp_path, workers):
    shop = Shop()
    with on(workers):
        result = train(shop.partition(tmp_path), tmp_path / "model", **LINK, epochs=3, no_report=False)
    features, ids = (
        {"item": torch.from_numpy(shop.tables["item"]["features"])},
        {name: range(size) for name, size in SIZES.items()},
    )
    with torch.no_grad():
        z = sagepipe.load_model(tmp_path / "model").to_dgl()(shop.dgl_graph("train"), features, ids=ids)
    scores, seen, known, test = (
        (z["user"] @ z["item"].T).numpy(),
        shop.bought("train"),
        shop.bought("train", "val"),
        shop.bought("test"),
    )
    model = manifest(tmp_path / "model")
    on_validation = ranking_scores(scores, seen, shop.bought("val"))
    assert model["ranking"]["val"]["cosine"] == pytest.approx(on_validation, abs=1e-4)
    best_epoch = model["epochs"][model["best_epoch"] - 1]["val"]
    assert best_epoch["ndcg_at_20"] == pytest.approx(on_validation["ndcg_at_20"], abs=1e-4)
    assert result["baselines"]["embeddings"] == pytest.approx(ranking_scores(scores, known, test), abs=1e-4)
    weighted = seen / np.sqrt(np.outer(seen.sum(1), seen.sum(0)))
    cosine = seen @ weighted.T @ weighted
    assert result["baselines"]["item_cosine"] == pytest.approx(ranking_scores(cosine, known, test), abs=1e-3)
    numbers = Graph.open(Folder(tmp_path / "graph")).node_sets["item"].read_column("id").to_numpy().argsort()
    found = result["baselines"]["popularity"]
    assert found == pytest.approx(ranking_scores(seen.sum(0) - numbers / 1000 + 0 * seen, known, test), abs=1e-3)
    assert result["test"]["recall_at_20"] > 3 * found["recall_at_20"]


def test_held_out_edges_reach_no_weight(tmp_path):
    moved = Shop()
    bought, seen = moved.tables["bought"], moved.bought("train")
    for row in np.flatnonzero(bought["split"] != "train"):
        bought["dst"][row] = np.flatnonzero(~seen[bought["src"][row]])[row % 50]
    for name, shop in {"a": Shop(), "b": moved}.items():
        train(
            shop.partition(tmp_path / name),
            tmp_path / name / "model",
            **LINK,
            epochs=1,
            degree_features=True,
            fanouts="3,3",
            sampler="keyed",
        )
    assert manifest(tmp_path / "a" / "model")["fingerprint"] == manifest(tmp_path / "b" / "model")["fingerprint"]


def first_batch(graph, **settings):
    """The task, and a mini-batch of 64 of its edges with every neighbour in it."""
    worker, settings = (
        Worker(Graph.open(Folder(graph)), WorkerSettings(device="cpu")),
        TrainSettings(temperature=0.2, id_dropout=0, **settings),
    )
    task = link_task(worker, settings)
    encoders = {
        name: NodeEncoder(ColumnSchema(numbers=["x"] * each.num_features), Encoding())
        for name, each in worker.graph.node_sets.items()
    }
    store = open_store(
        worker, task.split.training_view, encoders, SamplerChoice("keyed", "").new_sampler, torch.float32
    )
    loader = NeighborLoader(
        store, dict.fromkeys(store.samplers, (40, 40)), True, nodes_to_embed=task.objective.nodes_to_embed
    )
    return worker.graph, task, loader.load(Batches(store, task.seeds, 64, (0,), shuffle=True)[0])


def test_the_loss_is_a_softmax_corrected_for_popularity_without_true_neighbours(tmp_path):
    graph, task, batch = first_batch(Shop().partition(tmp_path))
    ids = {name: each.read_column("id").to_numpy() for name, each in graph.node_sets.items()}
    users, items, seen = ids["user"][batch.seeds.nodes], ids["item"][batch.seeds.dst], Shop().bought("train")
    z = F.normalize(torch.randn(128, 8, generator=torch.Generator().manual_seed(0))).requires_grad_()
    logits = z[:64] @ z[64:].T / 0.2 - torch.tensor(seen.sum(0)[items]).log()
    no_negatives = torch.tensor(seen[users][:, items] & ~np.eye(64, dtype=bool))
    assert no_negatives.any()
    losses = (
        task.objective.loss(task.head, z, batch.seeds, batch.loss_weights),
        F.cross_entropy(logits.masked_fill(no_negatives, -torch.inf), torch.arange(64)),
    )
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, z)) for loss in losses))


def test_the_predicted_edge_alone_is_hidden_from_both_its_ends(tmp_path):
    graph, _, batch = first_batch(Shop().partition(tmp_path))
    ids = {name: each.read_column("id").to_numpy() for name, each in graph.node_sets.items()}
    ends, seen = (
        {"user": ids["user"][batch.seeds.nodes], "item": ids["item"][batch.seeds.dst]},
        Shop().bought("train"),
    )
    for (src, relation, dst), lists in {
        ("item", "rev_bought", "user"): seen,
        ("user", "bought", "item"): seen.T,
    }.items():
        inner, outer = batch.blocks[1][src, relation, dst], batch.blocks[0][src, relation, dst]
        for sources, block in ((batch.dst_nodes[0][src][inner.index], inner), (outer.index, outer)):
            for row, (node, other) in enumerate(zip(ends[dst], ends[src], strict=True)):
                assert set(ids[src][sources[row, : block.counts[row]].tolist()]) == set(np.flatnonzero(lists[node])) - {
                    other
                }


def test_one_relation_needs_no_file_no_split_and_no_objective(tmp_path):
    bought = Shop().tables["bought"]
    edges = write_tables(tmp_path, {"id": [0]}, {"src": bought["src"], "dst": bought["dst"]})["edges"]
    result = sagepipe.run(edges=edges, src_type="user", dst_type="item", out=tmp_path / "out", dim=16)
    assert result["partition"]["types"] == {"item": 120, "user": 200}
    assert result["train"]["test"]["recall_at_20"] > 3 * result["train"]["baselines"]["popularity"]["recall_at_20"]
    assert "item cosine, test" in (tmp_path / "out" / "model" / "report.html").read_text()


@pytest.mark.parametrize("objective", ["link", "unsupervised"])
def test_a_directed_bipartite_graph_without_types_is_ranked_better_than_chance(tmp_path, objective):
    bought = Shop().tables["bought"]
    edges = write_tables(tmp_path, {"id": [0]}, {"src": bought["src"], "dst": bought["dst"] + 1000})["edges"]
    settings = {
        "objective": objective,
        "id_embeddings": "on",
        "dim": 16,
        "epochs": 20,
        "batch_size": 64,
        "no_report": True,
    }
    if objective == "unsupervised":
        settings["metric"] = "roc_auc"  # on so few validation edges, MRR would pick an epoch by chance
    test = sagepipe.run(edges=edges, directed=True, out=tmp_path / "out", **settings)["train"]["test"]
    assert test["recall_at_20"] > 0.25 if objective == "link" else test["roc_auc"] > 0.6


def test_an_undirected_graph_with_features(tmp_path):
    graph = Sample(edges=4000).partition(tmp_path)
    result = train(graph, tmp_path / "model", objective="link", epochs=5, learning_rate=0.01, no_report=False)
    assert result["test"]["recall_at_20"] > 1.3 * result["baselines"]["popularity"]["recall_at_20"]
