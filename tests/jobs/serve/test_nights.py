"""A server over a root of nights, and what a root keeps for it."""

import datetime
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import sagepipe
from tests.jobs.serve.servers import serving
from tests.multi_host.hosts import wait_for
from tests.timed import SMALL, day


def vectors_of(lake, date, ids):
    return np.stack(pd.read_parquet(lake.root / f"date={date}").set_index("id").loc[ids, "embedding"])


def test_nights_change_under_concurrent_clients_and_none_fails(lake, trained, tmp_path):
    lake.night(1)
    ids = lake.nodes["id"][:50].tolist()
    sagepipe.train(graph=trained / "graph", out=tmp_path / "other", dim=16, epochs=5, seed=1, report=False)
    done = threading.Event()

    def keep_asking():
        answers = []
        while not done.wait(0.02):
            answers.append(client.ask("predict", ids=ids))
        return answers

    with serving(root=lake.root) as client, ThreadPoolExecutor(3) as threads:
        asking = [threads.submit(keep_asking) for _ in range(3)]
        try:
            lake.change()
            with pytest.raises(sagepipe.HeldBackError):
                lake.night(2, max_drift=0)
            assert lake.night(3, model=tmp_path / "other", force=True)["alignment"]  # so its vectors are rotated
            wait_for(lambda: client.health()["night"] == "2026-03-03", "the next night")
            last = client.ask("predict", ids=ids)
        finally:
            done.set()
        answers = [answer for future in asking for answer in future.result()]
    assert {answer["night"] for answer in [*answers, last]} == {"2026-03-01", "2026-03-03"}
    published = {date: vectors_of(lake, date, ids) for date in ("2026-03-01", "2026-03-03")}
    for answer in [*answers, last]:
        np.testing.assert_allclose([row["embedding"] for row in answer["rows"]], published[answer["night"]], atol=1e-5)


def test_it_goes_on_while_the_root_cannot_be_read(lake, tmp_path):
    lake.night(1)
    node_id = int(lake.nodes["id"][0])
    questions = ("predict", "similar", "explain")
    with serving(root=lake.root) as client:
        before = [client.ask(question, ids=[node_id]) for question in questions]
        lake.root.rename(tmp_path / "away")
        wait_for(lambda: client.health()["status"] == "behind", "noticing the root's loss")
        after = [client.ask(question, ids=[node_id]) for question in questions]
        assert after[:2] == before[:2]
        assert after[2]["rows"][0]["output"] == pytest.approx(before[2]["rows"][0]["output"], abs=1e-5)
        began = datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC).timestamp()
        assert client.health()["age_seconds"] == pytest.approx(time.time() - began, abs=60)
        (tmp_path / "away").rename(lake.root)
        wait_for(lambda: client.health()["status"] == "ok", "noticing the root's return")


def test_a_root_keeps_the_inputs_of_its_latest_night_alone(lake, trained, tmp_path):
    lake.model = shutil.copytree(trained / "model", tmp_path / "model")
    lake.night(2, predictions=True)
    lake.night(3, predictions=True)  # of the same tables
    lake.change()
    lake.night(1, predictions=True, force=True)  # a backfill
    (kept,) = (lake.root / "_inputs").iterdir()
    assert sagepipe.info(kept, verify=True)["graph"]["fingerprint"] == sagepipe.info(lake.root)["latest"]["graph"]

    shutil.rmtree(lake.model)
    published = pd.read_parquet(lake.root / "date=2026-03-03").iloc[0]
    explained = sagepipe.explain(int(published["id"]), root=lake.root)
    np.testing.assert_allclose(explained["probabilities"], published["probabilities"], atol=1e-5)

    shutil.rmtree(kept)  # as in a root of an earlier release
    with pytest.raises(sagepipe.InputError, match="has not kept the graph and the model of 2026-03-03"):
        sagepipe.serve(root=lake.root)


@pytest.mark.slow
def test_recommendations_are_the_nights_and_follow_a_requests_rows(tmp_path):
    random = np.random.default_rng(0)
    users = random.integers(80, size=3000)
    items = users % 4 * 15 + random.integers(15, size=3000)
    orders = pd.DataFrame({"src": users, "dst": items, "at": day(random.uniform(0, 100, 3000))})
    types = {"src_type": "user", "dst_type": "item", "time_column": "at"}
    sagepipe.run(edges=orders, **types, objective="link", out=tmp_path / "out", **SMALL)
    schema = tmp_path / "schema.yaml"
    orders.to_parquet(tmp_path / "orders.parquet")
    (relation,) = sagepipe.info(tmp_path / "out/graph")["relations"]
    schema.write_text(f"edges: {{{relation}: {{path: orders.parquet, src-type: user, dst-type: item}}}}")
    stock = pd.DataFrame({"id": range(5, 60)})
    night = {"date": "2025-04-11", "recommend": 7, "candidates": stock, "include_linked": False, "force": True}
    sagepipe.nightly(schema=schema, model=tmp_path / "out/model", root=tmp_path / "root", **night)
    published = pd.read_parquet(tmp_path / "root/date=2025-04-11/_recommendations").sort_values(["src", "rank"])

    with serving(root=tmp_path / "root") as client:
        rows = client.ask("recommend", ids=list(range(80)), k=7, at="2025-04-11")["rows"]
        served = pd.DataFrame([item for row in rows for item in row["items"]])
        assert served["id"].tolist() == published["dst"].tolist()
        assert served["reason"].tolist() == published["reason"].tolist()
        np.testing.assert_allclose(served["score"], published["score"], atol=1e-4)

        best = rows[3]["items"][0]["id"]
        bought = [
            {"src": user, "dst": item, "at": "2025-04-12T09:00:00"} for user, item in [(3, best), (500, 20), (500, 21)]
        ]
        known, new, unknown = client.ask("recommend", ids=[3, 500, 600], k=3, edges=bought)["rows"]
        assert best not in [item["id"] for item in known["items"]]
        assert [row["cold_start"] for row in (known, new, unknown)] == [False, False, True]
        assert all(15 <= item["id"] < 30 for item in new["items"])
        assert {item["reason"] for item in unknown["items"]} == {"popular"}
        for question in ("predict", "similar"):  # 3 is a user and an item
            asked = {"ids": [3], "at": "2025-04-11"}
            assert client.ask(question, **asked) == client.ask(question, **asked, type="user")
        assert "must not be before" in client.send("/v1/recommend", {"ids": [3], "at": "2025-03-01"})[1]
