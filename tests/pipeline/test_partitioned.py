import functools

import numpy as np
import pytest
import torch

from partitioning.graph import Graph
from pipeline.sampling.keys import Keys
from pipeline.settings import WorkerSettings
from pipeline.stores.cache import Cache
from pipeline.stores.encoding import Encoding
from pipeline.stores.features import Scaler
from pipeline.stores.opening import open_store
from pipeline.stores.view import View
from pipeline.worker import Worker
from tests.gang import on_gang
from tests.pipeline.helpers import Sample, embed, manifest, train

CASES = [{"aggregator": name} for name in ("mean", "gcn", "pool", "meanpool", "lstm", "attention")]
CASES += [{"objective": "unsupervised"}, {"objective": "both", "walk_loss": "paper"}]
CASES += [{"inductive": True, "degree_features": True, "dropout": 0.3, "fanouts": "4,3,2"}]


def assert_as_replicated(graph, tmp_path, workers, **settings):
    settings = {"sampler": "keyed", "batch_size": 89, "fanouts": "5,4", "lstm_dim": 8} | settings
    whole = train(graph, tmp_path / "whole", **settings)
    vectors = embed(graph, tmp_path / "whole", tmp_path / "one")["embedding"]
    with on_gang(workers):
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
    with on_gang(2):
        assert train(graph, tmp_path / "fits")["store"] == "replicated"
        assert train(graph, tmp_path / "large", memory_gb=5e-5)["sampler"] == "keyed"
    assert manifest(tmp_path / "large")["store"] == "partitioned"


def exchanges(graph, fanout):
    worker = Worker.join(Graph.open(str(graph)), WorkerSettings(device="cpu", store="partitioned"), 16)
    scaler, sent, means = Scaler(Encoding(), torch.zeros(200), torch.ones(200)), {}, []
    for exchange in ("rows", "sums", "auto"):
        store = open_store(worker, View(), scaler, "keyed", torch.float16, exchange)
        block = store.sample(store.share(torch.arange(0, 3000, 50)), fanout, Keys.of(torch.tensor(0), 1).sample[0])
        before = worker.group.bytes_sent
        means.append(store.reduce(block))
        sent[exchange] = sum(worker.group.sizes(worker.group.bytes_sent - before))
        torch.testing.assert_close(means[-1], means[0])
    return sent, len(store.table.rows)


@pytest.mark.parametrize(("fanout", "smaller"), [(2, "rows"), (25, "sums")])
def test_the_smaller_of_rows_and_sums_is_sent(tmp_path, fanout, smaller):
    graph = Sample(nodes=3000, edges=40_000, features=200).partition(tmp_path)
    with on_gang(2) as gang:
        (sent, rows), (_, other_rows) = gang.run(functools.partial(exchanges, graph, fanout))
    assert sent["auto"] == sent[smaller] < max(sent.values())
    assert rows + other_rows == 3000


def churn(folder):
    """Each job's entries push out the other's."""
    cache, rank = Cache(WorkerSettings(cache_dir=folder, cache_gb=1e-4)), torch.distributed.get_rank()
    for turn in range(150):
        rows = np.full(10_000, key := turn * (rank + 1) % 7, np.int32)
        np.testing.assert_array_equal(cache.get(key, rows.nbytes, lambda rows=rows: [{"rows": rows}])["rows"], rows)


def test_two_jobs_build_and_evict_one_cache(tmp_path):
    with on_gang(2) as gang:
        gang.run(functools.partial(churn, tmp_path))
    assert len(list((tmp_path / "arrays-1").iterdir())) <= 4
