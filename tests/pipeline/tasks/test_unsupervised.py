"""Learning from random walks, and its validation on held-out edges."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import sagepipe
from partitioning.formats.graph import TEST, TRAIN, VAL, Graph
from partitioning.formats.types import EDGE_TYPE, NODE_TYPE, RELATION
from partitioning.io.storage import Folder
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.heads.similarity import SimilarityHead
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.samplers import DglSampler, KeyedSampler
from pipeline.stores.book import PartitionBook
from pipeline.stores.edge_splits import edge_splits
from pipeline.stores.view import View
from pipeline.stores.worker import Worker
from pipeline.tasks.evaluator import Computed
from pipeline.tasks.negatives import ContrastiveSeeds
from pipeline.tasks.unsupervised import unsupervised_task, walk_objective
from pipeline.tasks.unsupervised_evaluation import LinkEvaluator
from pipeline.tasks.walks import Walks, walk_ends
from tests.pipeline.helpers import Sample, embed, manifest, ragged, seeds_of, store_of, train
from tests.worker_group import on_worker_group

CPU = torch.device("cpu")


@pytest.mark.parametrize("sampler", [DglSampler, KeyedSampler])
def test_a_walk_takes_one_to_five_steps_and_stops_at_a_dead_end(sampler):
    path = [[node + 1] for node in range(5001)] + [[]]
    seeds = torch.arange(5002)
    steps = (
        walk_ends(
            store_of(sampler, path, torch.zeros(5002, 1)), (EDGE_TYPE,), seeds, 5, RandomKeys.derive(torch.tensor(1), 1)
        )
        - seeds
    )
    assert steps[-2:].tolist() == [1, 0]
    assert (steps[:-2].bincount() - torch.tensor([0] + [1000] * 5)).abs().max() < 140  # five standard deviations


def test_a_walk_never_pairs_a_node_with_itself():
    seeds = torch.arange(100)
    store = store_of(KeyedSampler, [[node ^ 1] for node in range(100)], torch.zeros(100, 1))
    assert torch.equal(walk_ends(store, (EDGE_TYPE,), seeds, 5, RandomKeys.derive(torch.tensor(1), 1)), seeds ^ 1)


def walks_with(degrees):
    return Walks((EDGE_TYPE,), degrees, degrees)


def test_the_losses_are_their_formulas():
    torch.manual_seed(0)
    z, seeds, loss_weights = F.normalize(torch.randn(28, 8)), seeds_of(torch.arange(4)), torch.full((4,), 0.25)
    tasks = {
        name: walk_objective(walks_with(torch.ones(4)), TrainSettings(walk_loss=name), ProcessGroup(), CPU)
        for name in ("paper", "softmax")
    }
    u, v, negatives = z[:4], z[4:8], z[8:]
    masks = {"paper": torch.rand(4, 20) < 0.3, "softmax": torch.tensor([[0, 1, 0, 0]] + [[0] * 4] * 3).bool()}
    paper = -F.logsigmoid((u * v).sum(1)) - (F.logsigmoid(-u @ negatives.T) * ~masks["paper"]).sum(1)
    softmax = -(u @ v.T / 0.5).masked_fill(masks["softmax"], -torch.inf).log_softmax(1).diag()
    for name, rows, losses in (("paper", z, paper), ("softmax", z[:8], softmax)):
        masked = ContrastiveSeeds(NODE_TYPE, seeds.nodes, false_negative_mask=masks[name])
        torch.testing.assert_close(tasks[name].loss(SimilarityHead(0.5), rows, masked, loss_weights), losses.mean())


def test_no_neighbour_is_a_negative_and_a_seed_does_not_see_its_end():
    lists, seeds = ragged(), torch.arange(1, 40)
    store = store_of(KeyedSampler, lists, torch.zeros(200, 1))
    task = walk_objective(walks_with(torch.ones(200)), TrainSettings(walk_length=1), ProcessGroup(), CPU)
    batch = NeighborLoader(store, {EDGE_TYPE: (40,)}, True, nodes_to_embed=task.nodes_to_embed).load(
        LocalBatch(ContrastiveSeeds(NODE_TYPE, seeds), len(seeds), 0)
    )
    ends, block = batch.dst_nodes[0][NODE_TYPE][len(seeds) :].tolist(), batch.blocks[0][EDGE_TYPE]
    for row, seed in enumerate(seeds.tolist()):
        assert set(block.index[row, : block.counts[row]].tolist()) == set(lists[seed]) - {ends[row]}
        near = [column != row and end in (seed, *lists[seed]) for column, end in enumerate(ends)]
        assert batch.seeds.false_negative_mask[row].tolist() == near


def test_negatives_are_drawn_by_degree_to_the_three_quarters():
    task = walk_objective(
        walks_with(torch.tensor([0, 1, 16, 0, 81])),
        TrainSettings(walk_loss="paper", negatives=36_000),
        ProcessGroup(),
        CPU,
    )
    store = store_of(KeyedSampler, [[]] * 5, torch.zeros(5, 1))
    drawn = (
        task.nodes_to_embed(store, ContrastiveSeeds(NODE_TYPE, torch.arange(0)), RandomKeys.derive(torch.tensor(1), 1))
        .ends[1]
        .nodes.bincount()
    )
    assert drawn.tolist() == pytest.approx([0, 1000, 8000, 0, 27_000], rel=0.1)


@pytest.mark.parametrize(
    ("objective", "loss"), [("unsupervised", "softmax"), ("unsupervised", "paper"), ("both", "softmax")]
)
def test_two_workers_take_the_steps_of_one(graph, tmp_path, objective, loss):
    settings = {"objective": objective, "walk_loss": loss, "sampler": "keyed", "batch_size": 73, "epochs": 3}
    one = train(graph, tmp_path / "one", **settings)
    with on_worker_group(2):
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


def judged(graph, view, splits):
    """The pairs of ids whose edges the view puts in those splits."""
    ids = graph.nodes.read_column("id").to_numpy()
    pieces = [each.edges.where(np.isin(each.split, splits)) for each in edge_splits(view, graph.edges, None)]
    return {pair for edges in pieces for pair in zip(ids[edges.src], ids[edges.dst], strict=True)}


def test_sampling_sees_neither_direction_of_a_held_out_edge(graph):
    opened = Graph.open(Folder(graph))
    seen, held = (judged(opened, View(holds_out=RELATION), splits) for splits in ([TRAIN], [VAL, TEST]))
    assert len(seen) + len(held) == opened.edges.num_edges
    assert 0.03 < len(held) / opened.edges.num_edges < 0.07
    assert not seen & (held | {(src, dst) for dst, src in held})


def test_the_same_edges_are_held_out_of_a_graph_that_has_grown(tmp_path):
    def held_out(sample, folder):
        graph = Graph.open(Folder(sample.partition(folder)))
        task = unsupervised_task(Worker(graph, WorkerSettings(device="cpu")), TrainSettings(objective="unsupervised"))
        return judged(graph, task.split.training_view, [VAL, TEST])

    today, tomorrow = Sample(), Sample(nodes=330)
    tomorrow.src, tomorrow.dst = today.src, today.dst
    assert held_out(today, tmp_path / "a") == held_out(tomorrow, tmp_path / "b") != set()


def test_link_scores_are_those_of_a_brute_force():
    random = np.random.default_rng(0)
    z, edges, pool = random.normal(size=(60, 4)), np.arange(20).reshape(10, 2), np.arange(20, 60)
    degrees = torch.from_numpy(random.integers(5, size=60))
    evaluator = LinkEvaluator(edges, pool, degrees, EDGE_TYPE, {NODE_TYPE: PartitionBook([range(60)], ALONE)})
    computed = [Computed(seeds, torch.from_numpy(z)[seeds.nodes]) for seeds in evaluator.seed_lists()]
    scores = evaluator.score(computed, ALONE)
    _, gains = evaluator.gains_over_degree(computed, ALONE)
    assert gains.mean() == pytest.approx(scores["roc_auc"] - scores["degree_roc_auc"])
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
