import statistics
import threading
from functools import partial

import numpy as np
import pytest
import torch

from partitioning.formats.graph import Graph
from partitioning.formats.types import EDGE_TYPE, NODE_TYPE
from partitioning.io.storage import Folder
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.sampling.batches import Batches
from pipeline.sampling.samplers import SamplerChoice
from pipeline.stores.opening import open_store
from pipeline.stores.view import View
from pipeline.stores.worker import Worker
from pipeline.tasks.examples import labelled_nodes
from pipeline.tasks.supervised import supervised_task
from pipeline.training.optimizer import DataParallelOptimizer, Schedule
from pipeline.training.step import TrainStep
from tests.pipeline.helpers import Sample, embed, manifest, new_model, train, unscaled
from tests.worker_group import on_worker_group

CASES = [{"aggregator": name} for name in ("mean", "gcn", "pool", "meanpool", "lstm", "attention")]
CASES += [{"objective": "unsupervised"}, {"objective": "both", "walk_loss": "paper"}]
CASES += [{"inductive": True, "degree_features": True, "dropout": 0.3, "fanouts": "4,3,2"}]


def assert_as_replicated(graph, tmp_path, workers, **settings):
    settings = {"sampler": "keyed", "batch_size": 89, "fanouts": "5,4", "lstm_dim": 8} | settings
    whole = train(graph, tmp_path / "whole", **settings)
    vectors = embed(graph, tmp_path / "whole", tmp_path / "one")["embedding"]
    with on_worker_group(workers):
        parted = train(graph, tmp_path / "parted", store="partitioned", **settings)
        again = embed(graph, tmp_path / "whole", tmp_path / "many", store="partitioned")["embedding"]
    assert (whole["store"], parted["store"]) == ("replicated", "partitioned")
    assert parted["losses"] == pytest.approx(whole["losses"], abs=1e-4)
    assert parted["test"] == pytest.approx(whole["test"], abs=1e-3)
    np.testing.assert_allclose(again, vectors, atol=1e-5)


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_the_replicated_stores_losses_and_embeddings(graph, tmp_path, settings):
    assert_as_replicated(graph, tmp_path, 2, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("parts", "method"), [(1, "hash"), (2, "metis"), (7, "hash")])
def test_three_workers_on_any_number_of_parts_with_weights(tmp_path, parts, method):
    sample = Sample()
    sample.weights = np.arange(len(sample.src)) % 4
    assert_as_replicated(sample.partition(tmp_path, parts=parts, method=method), tmp_path, 3)


@pytest.mark.slow
def test_the_reports_baselines_are_those_of_one_worker(graph, tmp_path):
    assert_as_replicated(graph, tmp_path, 3, no_report=False)
    parted, whole = (manifest(tmp_path / name)["baselines"] for name in ("parted", "whole"))
    assert parted["raw_features"] == whole["raw_features"] != parted["random"]


def test_auto_partitions_what_does_not_fit(graph, tmp_path):
    with on_worker_group(2):
        assert train(graph, tmp_path / "fits")["store"] == "replicated"
        assert train(graph, tmp_path / "large", memory_gb=1e-5)["sampler"] == "keyed"
    assert manifest(tmp_path / "large")["store"] == "partitioned"


def open_partitioned(graph, row_cache_gb=0):
    settings = WorkerSettings(device="cpu", store="partitioned", row_cache_gb=row_cache_gb)
    worker = Worker(Graph.open(Folder(graph)), settings)
    encoder = unscaled(worker.graph.nodes.num_features)
    return worker, open_store(
        worker, View(), {NODE_TYPE: encoder}, SamplerChoice("keyed", "").new_sampler, torch.float16
    )


def features_sent(graph, fanout, reply, row_cache_gb=0):
    """The bytes that all workers send for one block's features, which must be those of the files."""
    worker, store = open_partitioned(graph, row_cache_gb)
    store.reply, nodes, group = reply, torch.arange(worker.group.rank, 3000, 50), store.feature_exchange.group
    block = store.sample(EDGE_TYPE, nodes, fanout, torch.tensor(0))
    before = group.bytes_sent
    rows, means = store.gather(NODE_TYPE, nodes, block)
    sent = group.total(group.bytes_sent - before)
    whole = torch.from_numpy(worker.graph.nodes.take_features(np.arange(3000))).half().float()
    expected = (whole[block.index] * block.mask()[:, :, None]).sum(1) / block.counts.clamp(min=1)[:, None]
    torch.testing.assert_close((rows, means), (whole[nodes], expected))
    return sent


@pytest.mark.parametrize(("fanout", "smaller"), [(2, "rows"), (25, "sums")])
def test_the_smaller_of_rows_and_sums_is_sent(tmp_path, fanout, smaller):
    graph = Sample(nodes=3000, edges=40_000, features=201).partition(tmp_path)
    with on_worker_group(2) as group:
        sent = {way: group.run(partial(features_sent, graph, fanout, way))[0] for way in ("rows", "sums", "auto")}
    assert sent["auto"] <= 1.02 * sent[smaller] < max(sent.values())


def test_cached_rows_are_not_sent(tmp_path):
    graph = Sample(nodes=3000, edges=40_000, features=201).partition(tmp_path)
    with on_worker_group(2) as group:
        none, half, whole = (group.run(partial(features_sent, graph, 5, "rows", gb))[0] for gb in (0, 3e-4, 1))
    assert whole < 100 < half < none / 2


def cached_and_own_nodes(graph, rows):
    store = open_partitioned(graph, (rows + 0.5) * 18 / 1e9)[1]
    return store.row_caches[NODE_TYPE].nodes.numpy(), store.books[NODE_TYPE].own_span


@pytest.mark.parametrize("directed", [False, True])
def test_the_cache_has_the_remote_nodes_that_most_others_aggregate_from(tmp_path, directed):
    sample = Sample()
    sample.directed = directed
    graph = sample.partition(tmp_path)
    with on_worker_group(3) as group:
        found = group.run(partial(cached_and_own_nodes, graph, 40))
    reads = sample.dgl_graph().out_degrees().numpy()[Graph.open(Folder(graph)).nodes.read_column("id").to_numpy()]
    for cached, own in found:
        assert not set(cached) & set(own)
        assert sorted(reads[cached]) == sorted(np.delete(reads, own))[-40:]


def collectives_of_steps(graph):
    """For each step, the threads that its calls of torch.distributed came from."""
    worker, store = open_partitioned(graph, None)
    settings = TrainSettings(dim=8)
    task = supervised_task(worker, settings, labelled_nodes(worker, settings))
    calls, steps = [], []
    step = TrainStep(
        DataParallelOptimizer(new_model(settings, 9, 3), Schedule(128, 0.01), 0, worker.group), task, store
    )
    batches = Batches(store, task.seeds, 128, (0,), shuffle=True)

    def counted(function):
        return lambda *given, **named: (calls.append(threading.get_ident()), function(*given, **named))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "broadcast", "all_to_all_single", "all_gather_object"):
            patch.setattr(torch.distributed, name, counted(getattr(torch.distributed, name)))
        for _ in step.run_steps(batches, range(len(batches))):
            steps.append((len(calls), calls.count(threading.get_ident())))
            calls.clear()
    return steps


def test_a_step_makes_five_collectives_and_waits_only_for_the_gradients(tmp_path):
    graph = Sample(nodes=3000, edges=40_000).partition(tmp_path)
    with on_worker_group(2) as group:
        _, *steps, _, _ = group.run(partial(collectives_of_steps, graph))[0]
    assert statistics.median(steps[:11]) == (5, 1)
    assert max(steps) <= (6, 1)
