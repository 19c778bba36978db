"""Every input and output on a real S3 server."""

import threading

import fsspec
import numpy as np
import pytest

import sagepipe
from jobs.output.lease import Lease
from partitioning.io.storage import Folder
from pipeline.training.checkpoints import Checkpoints
from tests.graphs import cli, communities, read_embeddings, write_tables
from tests.s3 import KEEPER

SETTINGS = {"epochs": 2, "dim": 16, "parts": 2, "device": "cpu", "report": False}


@pytest.fixture
def remote(s3, tmp_path):
    """Tables on the server, and the embeddings that their local copy gives."""
    sagepipe.run(**write_tables(tmp_path / "tables", *communities(), shards=2), out=tmp_path / "local", **SETTINGS)
    for name in (tables := Folder(tmp_path / "tables")).files():
        Folder(s3).write(f"tables/{name}", tables.read(name))
    return {"nodes": f"{s3}/tables/nodes", "edges": f"{s3}/tables/edges/*.parquet", "out": f"{s3}/out"}


def assert_as_local(remote, tmp_path):
    fsspec.filesystem("s3").get(f"{remote['out']}/embeddings", str(tmp_path / "fetched"), recursive=True)
    np.testing.assert_array_equal(*(read_embeddings(tmp_path / name)[1] for name in ("fetched", "local/embeddings")))


@pytest.mark.slow
def test_the_whole_job(remote, tmp_path):
    out = Folder(remote["out"])
    sagepipe.run(**remote, **SETTINGS | {"report": True}, method="metis")
    with pytest.raises(sagepipe.InputError, match="--method was metis"):
        sagepipe.run(**remote, **SETTINGS)
    sagepipe.run(**remote, **SETTINGS, overwrite=True, cache_dir=tmp_path / "cold")
    assert sorted({name.split("/")[0] for name in (out / "graph").files()}) == [
        "_job.json",
        "_manifest.json",
        "edges",
        "nodes",
    ]
    assert_as_local(remote, tmp_path)
    with Lease(out / "other", 60), pytest.raises(sagepipe.BusyError):
        sagepipe.train(graph=f"{out}/graph", out=f"{out}/other")


@pytest.mark.long
def test_a_role_that_may_not_delete_makes_an_output_but_replaces_none(remote, s3):
    keys = {"AWS_ACCESS_KEY_ID": KEEPER["accessKey"], "AWS_SECRET_ACCESS_KEY": KEEPER["secretKey"]}
    line = "partition", "--nodes", remote["nodes"], "--edges", remote["edges"], "--out"
    for _ in range(2):
        made = cli(*line, f"{s3}/new", env=keys)
        assert made.returncode == 0, made.stderr
    sagepipe.partition(**remote)
    refused = cli(*line, remote["out"], "--parts", 2, "--overwrite", env=keys)
    assert (refused.returncode, "Deleting was refused" in refused.stderr) == (2, True), refused.stderr
    assert sagepipe.info(remote["out"], verify=True)["parts"] == 8


@pytest.mark.long
def test_a_server_that_goes_away_for_a_while(remote, s3_server, tmp_path, monkeypatch, capfd):
    save, back = Checkpoints.save, threading.Timer(12, s3_server.start)

    def save_during_an_outage(*arguments):
        if not back.ident:
            s3_server.stop()
            back.start()
        save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", save_during_an_outage)
    sagepipe.run(**remote, **SETTINGS)
    assert "does not answer" in capfd.readouterr().err
    assert_as_local(remote, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, 2, "Access was refused at s3://lake/"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "HOME": "/absent"}, 2, "your keys"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "SAGEPIPE_STORAGE_SECONDS": 0}, 1, "no answer for 0 s"),
    ],
    ids=["refused key", "no key", "no server"],
)
def test_a_store_that_cannot_be_used_is_named(s3, change, status, message):
    result = cli("partition", "--nodes", f"{s3}/nodes", "--edges", f"{s3}/edges", "--out", f"{s3}/out", env=change)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
    assert message in result.stderr
