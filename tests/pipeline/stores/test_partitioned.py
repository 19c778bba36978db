import functools

import numpy as np
import pytest
import torch

from partitioning.formats.graph import EDGE_TYPE, NODE_TYPE, Graph
from partitioning.io.storage import Folder
from pipeline.sampling.loader import RandomKeys
from pipeline.sampling.samplers import SamplerChoice
from pipeline.settings import WorkerSettings
from pipeline.stores.adjacency import View
from pipeline.stores.store import open_store
from pipeline.stores.worker import Worker
from tests.pipeline.helpers import Sample, embed, manifest, seeds_of, train, unscaled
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
    np.testing.assert_allclose(again, vectors, atol=1e-5)


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_the_replicated_stores_losses_and_embeddings(graph, tmp_path, settings):
    assert_as_replicated(graph, tmp_path, 2, **settings)


@pytest.mark.parametrize(("parts", "method"), [(1, "hash"), (2, "metis"), (7, "hash")])
def test_three_workers_on_any_number_of_parts_with_weights(tmp_path, parts, method):
    sample = Sample()
    sample.weights = np.arange(len(sample.src)) % 4
    assert_as_replicated(sample.partition(tmp_path, parts=parts, method=method), tmp_path, 3)


def test_auto_partitions_what_does_not_fit(graph, tmp_path):
    with on_worker_group(2):
        assert train(graph, tmp_path / "fits")["store"] == "replicated"
        assert train(graph, tmp_path / "large", memory_gb=5e-5)["sampler"] == "keyed"
    assert manifest(tmp_path / "large")["store"] == "partitioned"


def exchanges(graph, fanout):
    worker = Worker(Graph.open(Folder(graph)), WorkerSettings(device="cpu", store="partitioned"), 16)
    store, sent, means = (
        open_store(worker, View(), unscaled(200), SamplerChoice("keyed", "").new_sampler, torch.float16),
        {},
        [],
    )
    for exchange in ("rows", "sums", "auto"):
        store.exchange, seeds = exchange, store.local_seeds(seeds_of(torch.arange(0, 3000, 50)))
        block = store.sample(EDGE_TYPE, seeds.nodes, fanout, RandomKeys.derive(torch.tensor(0), 1).sample[0])
        before = worker.group.bytes_sent
        means.append(store.mean(NODE_TYPE, block))
        sent[exchange] = sum(worker.group.all_gather_int(worker.group.bytes_sent - before))
        torch.testing.assert_close(means[-1], means[0])
    return sent, len(store.features[NODE_TYPE].rows)


@pytest.mark.parametrize(("fanout", "smaller"), [(2, "rows"), (25, "sums")])
def test_the_smaller_of_rows_and_sums_is_sent(tmp_path, fanout, smaller):
    graph = Sample(nodes=3000, edges=40_000, features=200).partition(tmp_path)
    with on_worker_group(2) as group:
        (sent, rows), (_, other_rows) = group.run(functools.partial(exchanges, graph, fanout))
    assert sent["auto"] == sent[smaller] < max(sent.values())
    assert rows + other_rows == 3000
