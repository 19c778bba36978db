"""Link prediction with times."""

import numpy as np
import pandas as pd
import pytest
import torch

import sagepipe
from tests.pipeline.helpers import manifest, weights
from tests.timed import SMALL, Bank, day, rows_in
from tests.worker_group import on_worker_group

pytestmark = pytest.mark.slow

LINK = SMALL | {"objective": "link", "fanouts": "5"}


def bursts(folder, **settings):
    """Node k gets messages only around the time 10 k, from anyone. Only its latest edges say that it is next."""
    random, times = np.random.default_rng(0), np.arange(3000)
    edges = pd.DataFrame(
        {"src": 1000 + random.integers(50, size=3000), "dst": (times // 30 + random.integers(2, size=3000)), "t": times}
    )
    if "src_type" not in settings:  # in one space a sender is nearest to its like, so those are the active ones too
        edges["src"] = edges["dst"] + 1
    edges.to_parquet(folder / "edges")
    sagepipe.partition(edges=folder / "edges", time_column="t", out=folder / "graph", **settings)
    return folder / "graph"


@pytest.mark.parametrize("settings", [{"src_type": "user", "dst_type": "item"}, {"both_directions": True}], ids=str)
def test_it_learns_who_is_active_and_holds_out_the_latest_edges(tmp_path, settings):
    result = sagepipe.train(
        graph=bursts(tmp_path, **settings), out=tmp_path / "model", dim=16, epochs=4, no_report=True
    )
    assert result["test"]["average_precision"] > 0.85
    assert manifest(tmp_path / "model")["trained_until"] == pytest.approx(2699)


def test_rankings_are_those_of_the_embeddings_when_the_split_begins(tmp_path):
    bank = Bank(accounts=200)
    paid = bank.tables["paid"]
    paid["dst"], paid["split"] = (
        np.arange(900) % 70,
        np.where(paid["at"] < day(60), "train", np.where(paid["at"] < day(80), "val", "test")),
    )
    bank.schema["edges"]["paid"]["edge-split-column"] = "split"
    graph, _ = bank.partition(tmp_path)
    result = sagepipe.train(
        graph=graph, out=tmp_path / "model", **LINK | {"metric": "recall_at_20", "no_report": False}
    )
    sagepipe.embed(graph=graph, model=tmp_path / "model", at=day(80), out=tmp_path / "z")
    scores = np.inner(
        *(np.stack(rows_in(tmp_path / "z" / f"type={name}")["embedding"]) for name in ("account", "shop"))
    )
    known, new = (np.zeros(scores.shape, bool) for _ in range(2))
    known[tuple(paid[paid["split"] != "test"][["src", "dst"]].to_numpy().T)] = True
    new[tuple(paid[paid["split"] == "test"][["src", "dst"]].to_numpy().T)] = True
    new &= ~known & known.any(1, keepdims=True)
    hits = np.take_along_axis(new, np.where(known, -9, scores).argsort(1)[:, -20:], 1).sum(1)
    expected = (hits[new.any(1)] / new.sum(1)[new.any(1)]).mean()
    assert result["baselines"]["embeddings"]["new_recall_at_20"] == pytest.approx(expected, abs=1e-6)
    assert set(result["baselines"]) == {"embeddings", "popularity", "item_cosine", "buy_again"}


@pytest.mark.parametrize("relation", ["paid", "sent"])
def test_rewriting_the_test_period_changes_no_weight_and_no_validation_score(tmp_path, relation):
    results = []
    for name, bank in {"true": Bank(), "rewritten": Bank().rewrite_from(80)}.items():
        table = bank.tables[relation]
        table["split"] = np.where(table["at"] < day(60), "train", np.where(table["at"] < day(80), "val", "test"))
        bank.schema["edges"][relation]["edge-split-column"] = "split"
        graph, _ = bank.partition(tmp_path / name)
        results.append(
            sagepipe.train(graph=graph, out=tmp_path / name / "model", **LINK | {"epochs": 2, "id_embeddings": "on"})
        )
    true, rewritten = (
        {name: tensor for name, tensor in weights(tmp_path / each / "model").items() if "profile" not in name}
        for each in ("true", "rewritten")
    )
    torch.testing.assert_close(true, rewritten, rtol=0, atol=0)
    assert results[0]["val"]["average_precision"] == pytest.approx(results[1]["val"]["average_precision"], abs=1e-4)


@pytest.mark.parametrize(
    ("relation", "store"),
    [
        ("paid", "partitioned"),
        pytest.param("sent", "replicated", marks=pytest.mark.long),
        pytest.param("owns", "partitioned", marks=pytest.mark.long),
    ],
)
def test_two_workers_give_what_one_does(tmp_path, relation, store):
    graph, settings = Bank().partition(tmp_path)[0], LINK | {"relation": relation, "fanouts": "3,2"}
    one = sagepipe.train(graph=graph, out=tmp_path / "one", **settings)
    with on_worker_group(2):
        two = sagepipe.train(graph=graph, out=tmp_path / "two", store=store, **settings)
    assert two["losses"] == pytest.approx(one["losses"], abs=5e-4)
    assert two["test"] == pytest.approx(one["test"], abs=0.02)


def test_walks_along_timed_edges_are_refused(tmp_path):
    with pytest.raises(sagepipe.InputError, match="Use --objective link"):
        sagepipe.train(graph=bursts(tmp_path), out=tmp_path / "model", objective="unsupervised")


def test_a_split_of_timed_edges_that_mixes_times_is_refused(tmp_path):
    bank = Bank()
    bank.tables["paid"]["split"] = np.resize(["train", "train", "val", "test"], len(bank.tables["paid"]))
    bank.schema["edges"]["paid"]["edge-split-column"] = "split"
    with pytest.raises(sagepipe.InputError, match="not in order of time"):
        sagepipe.train(graph=bank.partition(tmp_path)[0], out=tmp_path / "model", **LINK)
