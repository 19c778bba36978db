import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobs.output import lease
from partitioning.construct import partition
from partitioning.io.errors import BusyError
from partitioning.io.storage import Folder
from tests.graphs import cli, communities, write_tables


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def test_a_rerun_does_nothing_and_other_settings_need_overwrite(command, tables):
    line = ["run", *tables, "--out", "out", "--epochs", 1, "--dim", 8, "--no-report"]
    assert command(*line).returncode == 0
    before = snapshot("out")
    again = command(*line, "--threads", 1)
    assert (again.returncode, again.stderr.count("already finished")) == (0, 3)
    for flags in (["--parts", 2], ["--seed", 1], ["--predictions"]):
        refused = command(*line, *flags)
        assert refused.returncode == 2
        assert f"{flags[0]} was" in refused.stderr and "--overwrite" in refused.stderr
    write_tables(".", *communities(nodes=300), shards=2)
    assert "another node table" in command(*line).stderr
    assert snapshot("out") == before

    Path("out/graph/notes.txt").write_text("mine")
    assert json.loads(command(*line, "--parts", 2, "--overwrite", "--json").stdout)["embed"]["nodes"] == 300
    assert len([*Path("out/graph/nodes").iterdir()]) == 2
    assert Path("out/graph/notes.txt").read_text() == "mine"


def test_a_job_that_was_cut_off_resumes(command, tables, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(partition, "_write_edges", interrupt)
        assert command("partition", *tables, "--out", "out").returncode == 1
    assert command("info", "out").returncode == 2
    before = sorted(snapshot(next(Path("out").glob("_work/*/out/nodes"))).values())
    assert command("partition", *tables, "--out", "out").returncode == 0
    assert sorted(snapshot("out/nodes").values()) == before != []
    assert Folder("out").names() == ["_job.json", "_manifest.json", "edges", "nodes"]


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize(
    "file", ["out", "out/thesis.txt", "out/nodes/a.parquet", "out/_manifest.json", "out/_job.json"]
)
def test_what_we_did_not_write_is_never_emptied(command, tables, file, flags):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("{}")
    before = snapshot(".")
    result = command("partition", *tables, "--out", "out", *flags)
    assert result.returncode == 2
    assert str(Path.cwd() / "out") in result.stderr
    assert snapshot(".") == before


def test_a_model_does_not_overwrite_its_graph(command, tables):
    command("partition", *tables, "--out", "graph")
    before = snapshot("graph")
    assert "holds graph files" in command("train", "--graph", "graph", "--out", "graph", "--overwrite").stderr
    assert snapshot("graph") == before


def test_a_held_output_exits_with_4_until_it_is_released(command, tables):
    with lease.Lease(Folder("out"), 600):
        result = cli("partition", *tables, "--out", "out", "--overwrite")
    assert result.returncode == 4
    assert "Another run has locked" in result.stderr and "Traceback" not in result.stderr
    assert command("partition", *tables, "--out", "out").returncode == 0


@pytest.mark.parametrize("store", ["file", "memory"])
def test_a_silent_holder_loses_its_lease_and_may_not_publish(tmp_path, monkeypatch, store):
    out = Folder(f"{store}://{tmp_path}/out")
    with lease.Lease(out, 600) as silent:
        silent.check()
        with pytest.raises(BusyError, match="has locked"), lease.Lease(out, 600):
            pass
        monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: time.time() + 601))
        with lease.Lease(out, 600) as successor:
            successor.check()
            with pytest.raises(BusyError, match="took over"):
                silent.check()
