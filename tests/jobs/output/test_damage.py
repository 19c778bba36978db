"""Damage to a finished folder, or to the work that a run left, is found and never used."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sagepipe
from jobs.output.staging import StagingArea
from partitioning.construct import partition
from tests.graphs import communities, read_embeddings, write_tables

SETTINGS = {"dim": 8, "epochs": 1, "parts": 2}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    tables = write_tables(folder, *communities())
    sagepipe.run(**tables, out=folder / "out", **SETTINGS)
    return tables, folder / "out"


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made[1], tmp_path / "out")


def test_verify_finds_a_flipped_bit_in_every_file(out):
    assert sagepipe.info(out, verify=True)["model"]["verified"]
    files = [path for path in out.rglob("*") if path.is_file() and path.name != "_job.json"]
    assert len(files) == 13
    for path in files:
        flip_a_bit(path)
        with pytest.raises(sagepipe.InputError, match=str(path)):
            sagepipe.info(out, verify=True)
        flip_a_bit(path)


@pytest.mark.parametrize("damage", [Path.unlink, cut_off, flip_a_bit])
@pytest.mark.parametrize("name", ["graph/edges/shard-00001.parquet", "embeddings/part-00001.parquet"])
def test_a_rerun_mends_a_graph_and_embeddings(made, out, name, damage):
    damage(out / name)
    with pytest.raises(sagepipe.InputError, match=name):
        sagepipe.info(out, verify=damage is flip_a_bit)
    sagepipe.run(**made[0], out=out, **SETTINGS)
    assert (out / name).read_bytes() == (made[1] / name).read_bytes()


def test_a_rerun_refuses_a_damaged_model_but_needs_no_report(made, out, capfd):
    (out / "model/report.html").unlink()
    sagepipe.run(**made[0], out=out, **SETTINGS)
    assert "report.html is missing" in capfd.readouterr().err
    flip_a_bit(out / "model/model.safetensors")
    with pytest.raises(sagepipe.InputError, match=r"model\.safetensors is damaged.*--overwrite"):
        sagepipe.run(**made[0], out=out, **SETTINGS)


def test_verify_misses_no_stage_of_a_run(out):
    (out / "model" / "_manifest.json").unlink()
    assert "model" not in sagepipe.info(out)
    with pytest.raises(sagepipe.InputError, match=r"model has no _manifest\.json"):
        sagepipe.info(out, verify=True)


def test_a_part_of_other_embeddings_is_not_read(out):
    parts = out / "embeddings"
    sagepipe.train(graph=out / "graph", out=out / "other", dim=8, epochs=1, seed=1, no_report=True)
    sagepipe.embed(graph=out / "graph", model=out / "other", out=out / "theirs")
    shutil.copy(out / "theirs/part-00001.parquet", parts / "part-00007.parquet")
    with pytest.raises(sagepipe.InputError, match=r"part-00007\.parquet is not in the manifest"):
        sagepipe.info(parts)
    (parts / "part-00007.parquet").replace(parts / "part-00001.parquet")
    with pytest.raises(sagepipe.InputError, match=r"00001\.parquet is (damaged, or is not|cut off or damaged)"):
        sagepipe.similar(0, embeddings=parts)


def test_a_finished_folder_outlives_its_claim(made, out):
    (out / "graph/_job.json").write_text("")
    assert sagepipe.partition(**made[0], out=out / "graph", parts=2)["nodes"] == 600
    with pytest.raises(sagepipe.InputError, match="--parts was 2"):
        sagepipe.partition(**made[0], out=out / "graph")


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_short_part_of_a_cut_off_run_is_written_again(out, tmp_path, monkeypatch):
    """As a store whose writes are not atomic leaves one."""
    job = {"graph": out / "graph", "model": out / "model", "out": tmp_path / "e"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StagingArea, "seal", interrupt)
        sagepipe.embed(**job)
    short, whole = sorted((tmp_path / "e").glob("_work/*/out/part-*"))
    cut_off(short)
    kept = whole.stat().st_ino
    sagepipe.embed(**job)
    assert (tmp_path / "e/part-00001.parquet").stat().st_ino == kept
    np.testing.assert_array_equal(read_embeddings(tmp_path / "e")[1], read_embeddings(out / "embeddings")[1])


def test_damaged_scratch_files_are_made_again(made, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(partition, "_write_edges", interrupt)
        sagepipe.partition(**made[0], out=tmp_path / "g", parts=2)
    for path in (tmp_path / "g").glob("_work/*/out/_scratch/**/*"):
        if path.is_file() and (path.suffix != ".done" or "write-nodes" in path.name):
            flip_a_bit(path)
    sagepipe.partition(**made[0], out=tmp_path / "g", parts=2)
    ours, theirs = (json.loads((graph / "_manifest.json").read_text()) for graph in (tmp_path / "g", made[1] / "graph"))
    assert ours["contents"] == theirs["contents"]


def test_a_refused_input_keeps_the_old_graph_and_the_finished_tasks(out, tmp_path, monkeypatch):
    nodes, edges = communities(nodes=300)
    edges["dst"][:100] = -5
    job = write_tables(tmp_path, nodes, edges) | {"out": out / "graph", "overwrite": True}
    with pytest.raises(sagepipe.InputError, match="--max-dangling"):
        sagepipe.partition(**job)
    assert sagepipe.info(out / "graph", verify=True)["nodes"] == 600
    monkeypatch.setattr(partition, "scatter_nodes", interrupt)
    assert sagepipe.partition(**job, max_dangling=0.1)["dropped"]["dangling"] == 100
