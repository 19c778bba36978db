"""Only what a manifest lists is ever deleted or replaced."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import sagepipe
from jobs.nightly import plan as night_plan
from partitioning.formats.ownership import split_files
from partitioning.io import Folder
from tests.graphs import communities, write_tables
from tests.typed import Shop

pytestmark = pytest.mark.usefixtures("two_parts")

SMALL = {"dim": 4, "epochs": 1, "no_report": True}
RELEASED = Path(__file__).parents[2] / "released"


def put(folder, *names):
    """Writes files as a user would, and returns a function that says whether all are still as they were."""
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("dim: 4")
    return lambda: all(path.is_file() and path.read_text() == "dim: 4" for path in paths)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    sagepipe.run(**write_tables(folder, *communities(60, 300)), out=folder / "out", parts=1, **SMALL)
    return folder / "out"


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


@pytest.fixture
def night(made, tmp_path):
    """Makes the night of a day in March, from tables that pass the checks unless `edges` is far from 300."""
    nodes, all_edges = communities(60, 300)
    tables = {
        count: write_tables(tmp_path / str(count), nodes, {end: ids[:count] for end, ids in all_edges.items()})
        for count in (300, 100)
    }

    def make(day, edges=300, **settings):
        settings = {"root": tmp_path / "root", "date": f"2026-03-{day:02}"} | settings
        return sagepipe.nightly(**tables[edges], model=made / "model", **settings)

    return make


def test_files_among_typed_results_survive_overwriting_and_mending(tmp_path):
    job = {"schema": Shop().write(tmp_path / "tables"), "out": tmp_path / "out", "objective": "link", **SMALL}
    sagepipe.run(**job, parts=2)
    kept = put(
        tmp_path / "out",
        "graph/nodes/user/notes.txt",
        "graph/edges/mine/a.parquet",
        "graph/_scratch/mine",
        "graph/_lock/mine.claim",
        "model/ids/mine.txt",
        "model/report.html",
        "model/settings.yaml",
        "model/_checkpoints/best.safetensors",
        "model/.draft-of-my-paper",
        "embeddings/type=item/index.faiss",
    )
    sagepipe.run(**job, parts=1, overwrite=True)
    assert kept()
    assert not list((tmp_path / "out").rglob("*-00001.parquet"))
    next((tmp_path / "out/embeddings/type=user").glob("part-*")).unlink()
    sagepipe.run(**job, parts=1)
    assert kept() and sagepipe.info(tmp_path / "out", verify=True)


def test_a_file_in_the_way_is_refused_before_the_old_result_goes(out):
    kept = put(out, "model/report.html", "embeddings/part-00009.parquet")
    job = {"graph": out / "graph", "out": out / "model", "overwrite": True, "dim": 8, "epochs": 1}
    with pytest.raises(sagepipe.InputError, match=r"report\.html is in the way"):
        sagepipe.train(**job)
    with pytest.raises(sagepipe.InputError, match=r"part-00009\.parquet is in the way"):
        sagepipe.embed(graph=out / "graph", model=out / "model", out=out / "embeddings")
    assert kept() and sagepipe.info(out / "model", verify=True)["settings"]["dim"] == 4


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["deleted", "damaged"])
def test_without_a_manifest_the_claim_says_what_is_ours(out, damage):
    kept = put(out, "embeddings/_rotation.npy")
    damage(out / "embeddings/_manifest.json")
    sagepipe.embed(graph=out / "graph", model=out / "model", out=out / "embeddings", overwrite=True)
    assert kept() and sagepipe.info(out / "embeddings", verify=True)


def test_every_file_of_an_earlier_release_is_known_as_ours():
    folders = [manifest.parent for manifest in RELEASED.rglob("_manifest.json")]
    assert len(folders) > 10
    assert {folder: foreign for folder in folders if (foreign := split_files(Folder(folder))[1])} == {}


def test_notes_beside_held_nights_stay(night, tmp_path):
    def hold(day):
        with pytest.raises(sagepipe.HeldBackError):
            night(day, edges=100)

    night(1)
    hold(2)
    hold(3)
    held = tmp_path / "root/_held"
    kept = put(held, "2026-03-02/notes.md", "2026-03-03/_report/notes.md")
    hold(3)
    night(3)
    assert sagepipe.info(tmp_path / "root")["held"] == ["2026-03-02"]
    night(4, keep=2)
    assert kept() and Folder(held).files() == ["2026-03-02/notes.md", "2026-03-03/_report/notes.md"]


def test_only_keep_removes_nights_and_only_ours(night, tmp_path):
    root = tmp_path / "root"
    for day in (1, 2, 3):
        night(day)
    shutil.copytree(root / "date=2026-03-01", root / "date=2026-03-01.bak")
    kept = put(root, "date=2026-03-02/_edge_sample/mine.parquet")
    (root / "date=2026-03-01/_manifest.json").unlink()
    night(4)
    assert len(pq.read_table(root / "date=2026-03-01")) == 60
    night(5, keep=1)
    assert [path.name[-2:] for path in sorted(root.glob("date=*"))] == ["ak", "02", "05"] and kept()


def test_a_mistyped_future_date_costs_no_night(night, tmp_path, monkeypatch):
    night(1)
    too_early = datetime.datetime.now(datetime.UTC).date() + datetime.timedelta(days=3)
    for date in ("2962-03-02", too_early.isoformat()):
        with pytest.raises(sagepipe.InputError, match=f"--date {date} lies in the future"):
            night(2, date=date, keep=1, force=True)
    with monkeypatch.context() as patch:  # as an earlier release allowed
        patch.setattr(night_plan, "_newest_date", lambda: "9999-12-31")
        night(2, date="2962-03-02", force=True)
    with pytest.raises(sagepipe.InputError, match="date=2962-03-02 lies in the future"):
        night(2, keep=1)
    shutil.rmtree(tmp_path / "root/date=2962-03-02")
    assert night(2)["follows"] == "2026-03-01"


def test_a_root_does_not_take_over_the_pointer_of_another_program(night, tmp_path):
    kept = put(tmp_path / "root", "_latest.json")
    with pytest.raises(sagepipe.InputError, match=r"_latest\.json, which `nightly` did not write"):
        night(1)
    assert kept()


def test_reused_nights_share_no_file_and_a_rewritten_table_is_never_reused(night, tmp_path):
    def stages(result):
        return json.loads(Path(result["path"], "_manifest.json").read_text())["stage_seconds"]

    night(1)
    assert "reuse" in stages(night(2))
    assert {path.stat().st_nlink for path in (tmp_path / "root").rglob("*") if path.is_file()} == {1}
    table = next((tmp_path / "300/nodes").iterdir())
    before = table.stat()
    table.write_bytes(table.read_bytes())
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert night(2)["status"] == "passed"
    assert "reuse" not in stages(night(3))


def test_the_cache_is_private_and_evicts_only_its_own_entries(made, tmp_path):
    cache = tmp_path / "cache"
    job = {"graph": made / "graph", "overwrite": True, "out": tmp_path / "model", "cache_dir": cache, **SMALL}
    sagepipe.train(**job)
    assert any(cache.glob("arrays-1/*/*"))
    assert [path for path in (cache, *cache.rglob("*")) if path.stat().st_mode & 0o077] == []
    kept = put(cache, "arrays-1/mine/notes.txt", "locks/notes.txt")
    sagepipe.train(**job, cache_gb=0)
    assert kept()


def test_the_demo_replaces_no_table(tmp_path):
    kept = put(tmp_path, "synthetic/nodes.parquet")
    with pytest.raises(sagepipe.InputError, match="Give another --out"):
        sagepipe.demo(out=tmp_path, workers=1, overwrite=True)
    assert kept()
