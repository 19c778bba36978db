"""The passwords and signatures in URLs reach no file, log or error, and may change without costing any work."""

import base64
import http.server
import json
import os
import threading
import traceback
import urllib.parse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sagepipe
from jobs.commands import partition
from partitioning.formats.manifest import fingerprint
from partitioning.io import redacted
from tests.graphs import communities

SECRET = "SE" + "CRET"  # in two parts, since a traceback quotes lines of this file


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://etl:pw@host:80/n.parquet: no", "http://***@host:80/n.parquet: no"),
        ("See https://host/e.csv?sv=1&sig=a%2Fb. Then", "See https://host/e.csv?***. Then"),
        ("['https://host/e.csv?sig=a'b']", "['https://host/e.csv?***']"),
        ("https://token@host/a?token", "https://***@host/a?***"),
        ("s3://key:a/b+c@bucket/x", "s3://***@bucket/x"),
        ("ftp://me@corp.com:p@ss@host/x", "ftp://***@host/x"),
        ("zip://a.csv::https://u:p@host/z.zip", "zip://a.csv::https://***@host/z.zip"),
        ("retries exceeded with url: /e.parquet?sig=1 (x)", "retries exceeded with url: /e.parquet?*** (x)"),
        ("abfss://container@account.dfs.core.windows.net/x", None),
        ("s3://bucket/day=2026-01-0?/part-?.parquet", None),
        ("http://host:80/a@b", None),
    ],
)
def test_what_is_hidden(text, expected):
    assert redacted(text) == (expected or text)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A server of two tables that gives no ETag, and wants the secret as a password or in the query."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            url = urllib.parse.urlsplit(self.path)
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            file = tmp_path / "served" / url.path.lstrip("/")
            if SECRET not in login + url.query or not file.is_file():
                self.send_error(404)
                return
            first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
            data = file.read_bytes()[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", len(data))
            self.send_header("Content-Type", "application/octet-stream")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    Path("served").mkdir()
    write_nodes("served/nodes.parquet", 1)
    pq.write_table(pa.table(communities(60, 300)[1]), "served/edges.parquet")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def write_nodes(path, sign):
    """Writes a file of one size, whatever the sign."""
    features = sign * np.random.default_rng(0).normal(size=60)
    table = pa.table({"id": np.arange(60), "features": features, "label": np.arange(60) % 2})
    pq.write_table(table, path, compression=None, write_statistics=False, use_dictionary=False)


def signed(host, rotation):
    return {
        "nodes": f"http://etl:{SECRET}{rotation}@{host}/nodes.parquet",
        "edges": f"http://{host}/edges.parquet?expires={rotation}&sig={SECRET}{rotation}",
    }


def files_with_the_secret():
    return [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_whole_job_keeps_no_secret_and_follows_the_content(host, said, monkeypatch):
    job = {"out": "out", "dim": 4, "epochs": 1, "parts": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("partitioning.construct.partition._write_edges", interrupt)
        sagepipe.run(**signed(host, 1), **job)
    assert files_with_the_secret() == []
    results = [sagepipe.run(**signed(host, 2), **job, no_report=True), sagepipe.info("out")]
    night = {"model": "out/model", "root": "root", "force": True}
    results.append(sagepipe.nightly(**signed(host, 3), **night, date="2026-01-01"))
    results.append(sagepipe.nightly(**signed(host, 4), **night, date="2026-01-02"))
    assert said.text.count("files are reused") == 1
    assert files_with_the_secret() == [] and SECRET not in said.text + json.dumps(results)
    assert f"{host}/nodes.parquet" in json.dumps(results)

    write_nodes("served/nodes.parquet", -1)
    assert sagepipe.nightly(**signed(host, 4), **night, date="2026-01-03")["changes"]["moved"] > 0
    with pytest.raises(sagepipe.InputError, match="another node table"):
        sagepipe.run(**signed(host, 4), **job)


def test_files_with_a_placeholder_time_are_told_apart_by_content(host):
    job = {"nodes": "served/nodes.parquet", "edges": "served/edges.parquet", "out": "graph", "parts": 1}
    os.utime(job["nodes"], (1, 1))
    sagepipe.partition(**job)
    write_nodes(job["nodes"], -1)
    os.utime(job["nodes"], (1, 1))
    with pytest.raises(sagepipe.InputError, match="another node table"):
        sagepipe.partition(**job)


def test_info_hides_what_an_earlier_release_stored(host):
    sagepipe.partition(edges="served/edges.parquet", src_type="a", dst_type="b", out="graph", parts=1)
    path = Path("graph/_manifest.json")
    stored = json.loads(path.read_text().replace(os.path.abspath("served/edges.parquet"), signed(host, 1)["edges"]))
    del stored["checksum"]
    path.write_text(json.dumps(stored | {"checksum": fingerprint(stored)}))
    assert SECRET in path.read_text() and SECRET not in json.dumps(sagepipe.info("graph"))


def test_no_error_or_traceback_has_a_secret(host, command, monkeypatch):
    def shown(function, *args, **settings):
        with pytest.raises(sagepipe.SagepipeError) as raised:
            function(*args, **settings)
        text = "".join(traceback.format_exception(raised.value))
        assert SECRET not in text
        return text

    tables = signed(host, 1)
    assert f"***@{host}/nodes.parquet" in shown(sagepipe.partition, **tables, id_column="absent", out="graph")
    assert "absent.parquet" in shown(sagepipe.partition, edges=tables["edges"].replace("edges", "absent"), out="graph")
    assert "not a zip or tar" in shown(sagepipe.dataset, "cora", from_=tables["nodes"], out="cora")
    usage = command("partition", tables["nodes"])
    assert usage.returncode == 2 and f"***@{host}" in usage.stderr

    for kind in (KeyError, PermissionError):

        def fail(*_, kind=kind):
            raise kind(tables["edges"])

        monkeypatch.setattr(partition, "make_graph", fail)
        assert f"{kind.__name__}: " in shown(sagepipe.partition, **tables, out="graph")


@pytest.mark.parametrize("kind", ["mlflow", "tensorboard"])
def test_a_track_dir_that_is_a_url_is_refused(host, kind):
    sagepipe.partition(edges="served/edges.parquet", out="graph", parts=1)
    for job in (sagepipe.train, sagepipe.tune):
        with pytest.raises(sagepipe.InputError, match=r"--track-dir memory://\*\*\*@bucket/runs is a URL"):
            job(graph="graph", out="model", track=kind, track_dir=f"memory://me:{SECRET}@bucket/runs")
    assert not Path("memory:").exists()
