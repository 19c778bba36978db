import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from jobs.commands import doctor
from tests.graphs import communities, read_embeddings, shared, write_tables


def test_json_has_the_promised_keys_and_info_agrees(command, tables):
    write_tables(".", *communities(classes=2), shards=2)

    def as_json(*args):
        result = command(*args, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    alone = {
        "partition": as_json("partition", *tables, "--out", "out/graph"),
        "train": as_json("train", "--graph", "out/graph", "--out", "out/model", "--epochs", 2),
        "embed": as_json("embed", "--graph", "out/graph", "--model", "out/model", "--out", "out/embeddings"),
    }
    run = as_json("run", *tables, "--out", "out", "--epochs", 2)
    assert run.keys() == {"path", "seconds", *alone}
    for name, keys in {
        "partition": "nodes edges features dropped",
        "train": "losses epoch_seconds restarts sampler val test",
        "embed": "nodes dim",
    }.items():
        assert run[name].keys() == alone[name].keys() >= {"path", "seconds", *keys.split()}
    assert run["partition"]["dropped"].keys() == {"dangling", "duplicate", "self_loop"}
    assert len(run["train"]["losses"]) == len(run["train"]["epoch_seconds"]) == 2
    for split in ("val", "test"):
        assert run["train"][split].keys() >= {"micro_f1", "macro_f1", "roc_auc", "average_precision"}

    info = as_json("info", "out")
    assert (info["graph"]["edges"], info["model"]["test"]) == (run["partition"]["edges"], run["train"]["test"])
    assert (info["embeddings"]["nodes"], info["embeddings"]["dim"]) == (600, 256)
    assert as_json("info", "out/model")["kind"] == "model"
    assert "600" in command("info", "out/graph").stdout


def test_one_config_serves_several_commands_and_flags_win(command, tables):
    Path("c.yaml").write_text(
        "nodes: nodes\nedges: edges\nparts: 2\ntables: {max-dangling: 0.5, directed: true}\nepochs: 1\n"
    )
    assert command("partition", "--config", "c.yaml", "--out", "out", "--parts", 3).returncode == 0
    graph = json.loads(command("info", "out", "--json").stdout)
    assert (graph["parts"], graph["tables"]["max_dangling"], graph["tables"]["directed"]) == (3, 0.5, True)


def test_a_refusal_is_one_line_and_status_2(command, tables):
    Path("c.yaml").write_text("prats: 2")
    result = command("partition", *tables, "--out", "out", "--config", "c.yaml")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "Error: c.yaml: 'prats' is not a setting. Is it 'parts'?\n"


def test_doctor_names_the_sampler_and_the_fix_for_what_is_missing(command, monkeypatch):
    version = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: None if name == "ray" else version(name))
    report = json.loads(command("doctor", "--device", "cpu", "--json").stdout)
    assert report["versions"]["torch"] == version("torch")
    assert (report["device"], report["sampler"]) == ("cpu", "dgl" if version("dgl") else "keyed")
    assert report["sampler_reason"]
    assert "pip install 'ray[default,train]'" in command("doctor").stdout


@pytest.mark.long  # tests/gpu always runs its twin
def test_the_main_job_on_a_real_graph_with_two_workers(command, tmp_path, cluster):
    photo = shared("photo")
    flags = ["--out", tmp_path, "--workers", 2, "--threads", 1, "--device", "cpu", "--epochs", 3, "--json"]
    result = command("run", "--nodes", photo["nodes"], "--edges", photo["edges"], *flags)
    assert result.returncode == 0, result.stderr
    trained = json.loads(result.stdout)["train"]
    assert trained["workers"] == 2
    assert trained["test"]["micro_f1"] > 0.85
    ids, vectors = read_embeddings(tmp_path / "embeddings")
    assert ids == sorted(pq.read_table(photo["nodes"], columns=["id"])["id"].to_pylist())
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
