"""What a real server answers and refuses."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sagepipe
from jobs.serve import app
from pipeline.serving.served import ServedGraph
from tests.graphs import communities
from tests.jobs.serve.servers import Client, serving
from tests.multi_host.hosts import wait_for

NODES, _ = communities()
ID, OTHER = (int(node_id) for node_id in NODES["id"][:2])
ROW = {"id": -1, "features": np.asarray(NODES["features"][0]).tolist()}


@pytest.fixture(scope="module")
def client(trained):
    with serving(graph=trained / "graph", model=trained / "model") as client:
        yield client


def test_it_answers_as_the_commands_do(client, trained, tmp_path):
    folders = {"graph": trained / "graph", "model": trained / "model"}
    sagepipe.embed(**folders, out=tmp_path, predictions=True)
    expected = pd.read_parquet(tmp_path).set_index("id").loc[ID]
    looked_up = client.ask("predict", ids=[ID, str(ID), float(ID)])
    in_a_thread = client.ask("predict", ids=[ID] * 100)
    assert looked_up["night"] is None
    for row in looked_up["rows"] + in_a_thread["rows"]:
        assert list(row) == ["id", "embedding", "prediction", "probabilities"]
        np.testing.assert_allclose(row["embedding"], expected["embedding"], atol=1e-5)
        assert row["prediction"] == expected["prediction"]

    (similar,) = client.ask("similar", ids=[ID], k=5)["rows"]
    nearest = sagepipe.similar(ID, embeddings=tmp_path, top=5)["neighbours"]
    assert similar["neighbours"] == [pytest.approx(neighbour, abs=1e-5) for neighbour in nearest]

    (explained,) = client.ask("explain", ids=[ID], k=3)["rows"]
    reasons = sagepipe.explain(ID, **folders, top=3)
    for name in ("features", "neighbours"):
        assert explained[name] == [pytest.approx(part, abs=1e-4) for part in reasons[name]]
    (new,) = client.ask("explain", nodes=[ROW], edges=[{"src": -1, "dst": ID}])["rows"]
    assert [neighbour["id"] for neighbour in new["neighbours"]] == [ID]


@pytest.mark.parametrize(
    ("question", "body", "status", "message"),
    [
        ("predict", b"{", 422, "must be a JSON object"),
        ("predict", b"[" * 100_000, 422, "must be a JSON object"),
        ("predict", b" " * (5 << 20), 413, "larger than 4 MiB"),
        ("predict", {}, 422, "`ids` names no node"),
        ("predict", {"id": [ID]}, 422, "`id` is not a field"),
        ("predict", {"ids": ID}, 422, "`ids`: "),
        ("predict", {"ids": [ID] * 1001}, 422, "`ids`: .*1000"),
        ("predict", {"ids": [True]}, 422, "`ids` has True"),
        ("predict", {"ids": [10**30]}, 422, "`ids` has '1000.*lacks"),
        ("predict", {"ids": [[ID, ID]]}, 422, "`ids` has a list"),
        ("predict", {"ids": [ID], "type": "user"}, 422, "Leave `type` out"),
        ("predict", {"ids": [ID], "at": "2026-01-01"}, 422, "`at` needs times"),
        ("predict", {"nodes": ROW}, 422, "`nodes` must be a list of rows"),
        ("predict", {"nodes": [7]}, 422, "nodes, row 1"),
        ("predict", {"nodes": [{"id": -1}]}, 422, "nodes has no column 'features'"),
        ("predict", {"nodes": [ROW, {"id": -2, "feature": []}]}, 422, "nodes: .*column 'feature'"),
        ("predict", {"nodes": [ROW | {"features": [1, 2]}]}, 422, "2 (features|values)"),
        ("predict", {"nodes": [ROW | {"features": "many"}]}, 422, "nodes.*'features'"),
        ("predict", {"nodes": [ROW, ROW | {"id": -2, "features": "1"}]}, 422, "'features' must have lists"),
        ("predict", {"nodes": [ROW | {"features": {"a": 1}}]}, 422, "'features'"),
        ("predict", {"ids": [ID], "edges": [{"src": ID, "dst": -5}]}, 422, "-5 in column 'dst' of edges"),
        ("predict", {"ids": [ID], "edges": [{"src": ID, "dst": OTHER}] * 10_001}, 422, "`edges` have 10,001 rows"),
        ("similar", {"ids": [ID], "k": 0}, 422, "`k`: "),
        ("explain", {"ids": [ID] * 11}, 422, "`ids`: .*10"),
        ("recommend", {"ids": [ID]}, 422, "--objective link"),
        ("nothing", {}, 404, "/v1/predict"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_in_words_that_name_its_field(client, question, body, status, message):
    found, text = client.send(f"/v1/{question}", body)
    assert found == status, text
    assert re.search(message, json.loads(text)["error"]), text


def test_concurrent_requests_never_see_each_others_rows(client):
    others = NODES["id"][1:9].tolist()
    bodies = [
        {"ids": [ID, -1], "nodes": [ROW], "edges": [{"src": -1, "dst": ID}, {"src": -1, "dst": other}]}
        for other in others
    ]
    bodies.append({"ids": [ID]})
    alone = [client.ask("predict", **body) for body in bodies]
    assert len({json.dumps(answer) for answer in alone}) == len(bodies)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda body: client.ask("predict", **body), bodies * 10)) == alone * 10


def test_load_beyond_the_limit_is_shed(client, monkeypatch):
    may_answer = threading.Event()
    monkeypatch.setattr(ServedGraph, "explain", lambda *_: may_answer.wait() and [])
    with ThreadPoolExecutor(app.MOST_EXPLANATIONS) as threads:
        waiting = [threads.submit(client.ask, "explain", ids=[ID]) for _ in range(app.MOST_EXPLANATIONS)]
        try:
            in_progress = f"sagepipe_requests_in_progress {app.MOST_EXPLANATIONS}"
            wait_for(lambda: in_progress in client.send("/metrics")[1], "a full queue")
            assert client.send("/v1/explain", {"ids": [ID]})[0] == 503
            assert client.ask("predict", ids=[ID])["rows"]
        finally:
            may_answer.set()
    assert [future.result()["rows"] for future in waiting] == [[]] * app.MOST_EXPLANATIONS
    samples = [
        sample for family in text_string_to_metric_families(client.send("/metrics")[1]) for sample in family.samples
    ]
    shed = [sample.value for sample in samples if sample.labels == {"path": "/v1/explain", "status": "503"}]
    assert shed[0] == 1


def test_the_docs_load_nothing_and_their_example_works(client):
    _, page = client.send("/docs")
    assert "http" not in page and "id, features" in page
    example = re.search("<pre>(.*)</pre>", page)[1].replace("&quot;", '"')
    assert client.ask("predict", **json.loads(example))["rows"]


def test_without_a_token_only_loopback_may_ask(client, trained, monkeypatch):
    assert client.send("/v1/predict", {"ids": [ID]}, Host="shop.example")[0] == 403
    assert client.send("/v1/predict", {"ids": [ID]}, Host="localhost:80")[0] == 200
    monkeypatch.delenv("SAGEPIPE_TOKEN", raising=False)
    with pytest.raises(sagepipe.InputError, match="Set SAGEPIPE_TOKEN"):
        sagepipe.serve(graph=trained / "graph", model=trained / "model", host="0.0.0.0")
    with pytest.raises(sagepipe.InputError, match=r"Cannot listen.*--port"):
        sagepipe.serve(graph=trained / "graph", model=trained / "model", port=client.port)


@pytest.mark.slow
def test_the_command_needs_its_token_and_no_ray_and_stops_when_asked(trained):
    script = "import sys; sys.modules['ray'] = None; import sagepipe; sagepipe.main()"
    flags = ["--graph", trained / "graph", "--model", trained / "model", "--port", "0"]
    environment = os.environ | {"SAGEPIPE_TOKEN": "s3cret"}
    with subprocess.Popen(
        [sys.executable, "-c", script, "serve", *flags], stderr=subprocess.PIPE, env=environment
    ) as child:
        try:
            client = Client(
                int(next(filter(None, (re.search(rb"Serving at \S+:(\d+)", line) for line in child.stderr)))[1])
            )
            assert client.health() == {"status": "ok", "night": None, "age_seconds": None}
            for path in ("/metrics", "/docs", "/openapi.json", "/v1/predict"):
                assert client.send(path)[0] == client.send(path, Authorization="Bearer s3cré")[0] == 401
            assert client.send("/v1/predict", {"ids": [ID]}, Authorization="Bearer s3cret")[0] == 200
        finally:
            child.send_signal(signal.SIGTERM)
    assert child.returncode == 0
