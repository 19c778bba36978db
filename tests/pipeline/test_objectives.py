"""Learning from walks, from several labels a node, from degrees, and without the nodes that are to be unseen."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import sagepipe
from partitioning.graph import Graph
from pipeline.group import Group
from pipeline.sampling.dgl_sampler import DglSampler
from pipeline.sampling.keyed import KeyedSampler
from pipeline.sampling.keys import Keys
from pipeline.sampling.walks import walk_ends
from pipeline.settings import TrainSettings, WorkerSettings
from pipeline.stores.view import View
from pipeline.training.links import LinkJudge
from pipeline.training.task import plan_task
from pipeline.training.unsupervised import PaperLoss, SoftmaxLoss
from pipeline.worker import Worker
from tests.gang import on_gang
from tests.graphs import write_tables
from tests.pipeline.helpers import Sample, assert_same_weights, embed, manifest, store_of, train, weights

CPU = torch.device("cpu")


@pytest.mark.parametrize("sampler", [DglSampler, KeyedSampler])
def test_a_walk_takes_one_to_five_steps_and_stops_at_a_dead_end(sampler):
    path = [[node + 1] for node in range(5001)] + [[]]
    seeds = torch.arange(5002)
    steps = walk_ends(store_of(sampler, path, torch.zeros(5002, 1)), seeds, 5, Keys.of(torch.tensor(1), 1)) - seeds
    assert steps[-2:].tolist() == [1, 0]
    assert (steps[:-2].bincount() - torch.tensor([0] + [1000] * 5)).abs().max() < 140  # five standard deviations


def test_a_walk_never_pairs_a_node_with_itself():
    seeds = torch.arange(100)
    store = store_of(KeyedSampler, [[node ^ 1] for node in range(100)], torch.zeros(100, 1))
    assert torch.equal(walk_ends(store, seeds, 5, Keys.of(torch.tensor(1), 1)), seeds ^ 1)


def test_the_losses_are_their_formulas():
    torch.manual_seed(0)
    z, seeds, shares = F.normalize(torch.randn(28, 8)), torch.arange(4), torch.full((4,), 0.25)
    arguments = torch.ones(4), TrainSettings(), Group(), CPU
    u, v, negatives = z[:4], z[4:8], z[8:]
    paper = -F.logsigmoid((u * v).sum(1)) - 20 * F.logsigmoid(-u @ negatives.T).mean(1)
    torch.testing.assert_close(PaperLoss(*arguments).loss(None, z, seeds, shares), paper.mean())
    softmax = -(u @ v.T / 0.5).log_softmax(1).diag()
    torch.testing.assert_close(SoftmaxLoss(*arguments).loss(None, z[:8], seeds, shares), softmax.mean())


def test_negatives_are_drawn_by_degree_to_the_three_quarters():
    loss = PaperLoss(torch.tensor([0, 1, 16, 0, 81]), TrainSettings(negatives=36_000), Group(), CPU)
    store = store_of(KeyedSampler, [[]] * 5, torch.zeros(5, 1))
    drawn = loss.expand(store, torch.arange(0), Keys.of(torch.tensor(1), 1)).bincount()
    assert drawn.tolist() == pytest.approx([0, 1000, 8000, 0, 27_000], rel=0.1)


@pytest.mark.parametrize(
    ("objective", "loss"), [("unsupervised", "softmax"), ("unsupervised", "paper"), ("both", "softmax")]
)
def test_two_workers_take_the_steps_of_one(graph, tmp_path, objective, loss):
    settings = {"objective": objective, "walk_loss": loss, "sampler": "keyed", "batch_size": 73, "epochs": 3}
    one = train(graph, tmp_path / "one", **settings)
    with on_gang(2):
        two = train(graph, tmp_path / "two", **settings)
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-4)
    assert two["val"] == pytest.approx(one["val"], abs=1e-3)


def test_a_graph_with_no_labels_is_judged_on_held_out_edges(tmp_path):
    graph = Sample(nodes=900, edges=9000).partition(tmp_path, label_column="")
    result = train(graph, model := tmp_path / "model", epochs=15, batch_size=128, learning_rate=0.01)
    assert (manifest(model)["objective"], manifest(model)["metric"]) == ("unsupervised", "mrr")
    assert result["test"].keys() == {"roc_auc", "mrr", "degree_roc_auc", "degree_mrr", "loss"}
    assert result["test"]["roc_auc"] > result["test"]["degree_roc_auc"] + 0.08
    with pytest.raises(sagepipe.InputError, match="--predictions needs a model that learnt from labels"):
        embed(graph, model, tmp_path / "out", predictions=True)
    with pytest.raises(sagepipe.InputError, match="needs labels"):
        train(graph, tmp_path / "other", objective="both")


def test_sampling_sees_neither_direction_of_a_held_out_edge(graph):
    opened = Graph.open(str(graph))
    view = View(None, opened.read_column(opened.shards, "key").to_numpy().astype(np.uint32))
    pieces = [edges for shard in opened.shards for edges in opened.read_edges(shard)]
    seen, held = (
        {pair for edges in map(select, pieces) for pair in zip(edges.dst, edges.src, strict=True)}
        for select in (view.visible_edges, view.held_out_edges)
    )
    assert len(seen) + len(held) == opened.edges
    assert 0.03 < len(held) / opened.edges < 0.07
    assert not seen & (held | {(src, dst) for dst, src in held})


def test_the_same_edges_are_held_out_of_a_graph_that_has_grown(tmp_path):
    def held_out(sample, folder):
        graph = Graph.open(str(sample.partition(folder)))
        task = plan_task(Worker.join(graph, WorkerSettings(device="cpu"), 16), TrainSettings(objective="unsupervised"))
        ids = graph.read_column(graph.shards, "id").to_numpy()
        held = [task.view.held_out_edges(edges) for shard in graph.shards for edges in graph.read_edges(shard)]
        return {pair for edges in held for pair in zip(ids[edges.src], ids[edges.dst], strict=True)}

    today, tomorrow = Sample(), Sample(nodes=330)
    tomorrow.src, tomorrow.dst = today.src, today.dst
    assert held_out(today, tmp_path / "a") == held_out(tomorrow, tmp_path / "b") != set()


def test_link_scores_are_those_of_a_brute_force():
    random = np.random.default_rng(0)
    z, edges, pool = random.normal(size=(60, 4)), np.arange(20).reshape(10, 2), np.arange(20, 60)
    degrees = torch.from_numpy(random.integers(5, size=60))
    scores = LinkJudge(edges, pool, degrees).score(z)
    rivals = [[src, *pool] for _, src in edges]
    products = [z[nodes] @ z[dst] for nodes, (dst, _) in zip(rivals, edges, strict=True)]
    assert scores["mrr"] == pytest.approx(np.mean([1 / (row >= row[0]).sum() for row in products]))
    for name, rows in {"roc_auc": products, "degree_roc_auc": [degrees[nodes] for nodes in rivals]}.items():
        assert scores[name] == pytest.approx(np.mean([roc_auc_score([1] + [0] * 40, row) for row in rows]))


def test_collapse_is_warned_of(graph, tmp_path, said):
    train(graph, tmp_path / "sound", objective="unsupervised")
    assert "collapsed" not in said.text
    sample = Sample()
    sample.x[:] = 1
    train(sample.partition(tmp_path), tmp_path / "model", objective="unsupervised")
    assert "collapsed toward one point" in said.text


@pytest.mark.parametrize("sampler", ["dgl", "keyed"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"degree_features": True, "aggregator": "lstm"},
        {"objective": "both", "walk_loss": "paper"},
        {"objective": "unsupervised"},
    ],
    ids=str,
)
def test_inductive_training_learns_nothing_of_validation_and_test_nodes(graph, tmp_path, sampler, settings):
    sample = Sample()
    hidden = sample.split != "train"
    sample.x[hidden], sample.labels[hidden] = 1000, 7
    touched = hidden[sample.src] | hidden[sample.dst]
    sample.src[touched], sample.dst[touched] = hidden.argmax(), np.arange(touched.sum()) % 300
    changed = sample.partition(tmp_path)
    for name, each in {"true": graph, "changed": changed}.items():
        train(each, tmp_path / name, inductive=True, epochs=1, batch_size=64, sampler=sampler, **settings)
    assert_same_weights(tmp_path / "true", tmp_path / "changed")
    train(changed, tmp_path / "seen", epochs=1, batch_size=64, sampler=sampler, **settings)
    assert not torch.equal(*(weights(tmp_path / name)["layers.0.fc_self.weight"] for name in ("true", "seen")))


def test_test_labels_change_no_weight_when_both_losses_train(graph, tmp_path):
    sample = Sample()
    sample.labels[sample.split == "test"] = 9
    train(graph, tmp_path / "true", objective="both")
    train(sample.partition(tmp_path), tmp_path / "changed", objective="both")
    assert_same_weights(tmp_path / "true", tmp_path / "changed")


def test_several_labels_a_node(tmp_path):
    sample = Sample(nodes=900)
    sample.labels = [[name for name, value in zip("abc", row[3:], strict=False) if value > 0] for row in sample.x]
    graph = sample.partition(tmp_path)
    result = train(graph, tmp_path / "model", epochs=15, batch_size=64)
    assert result["test"]["micro_f1"] > 0.85
    sagepipe.embed(graph=graph, model=tmp_path / "model", out=tmp_path / "out", predictions=True)
    scores = sagepipe.evaluate(graph=graph, embeddings=tmp_path / "out")["scores"]
    assert scores["predictions"]["micro_f1"] == pytest.approx(result["test"]["micro_f1"])
    assert scores["raw_features"]["micro_f1"] > 0.95 > 0.6 > scores["random"]["micro_f1"]


@pytest.mark.parametrize("own", [False, True])
def test_degree_features(tmp_path, said, own):
    sample = Sample(nodes=900, edges=3000)
    busy = np.bincount([*sample.src, *sample.dst], minlength=900) >= 8
    nodes = {"id": np.arange(900), "label": busy} | ({"features": sample.x} if own else {})
    tables = write_tables(tmp_path, nodes, {"src": sample.src, "dst": sample.dst})
    result = sagepipe.run(**tables, out=tmp_path / "out", degree_features=own, epochs=10, batch_size=64, dim=16)
    assert result["train"]["test"]["roc_auc"] > 0.95
    assert ("role, not its community" in said.text) != own
