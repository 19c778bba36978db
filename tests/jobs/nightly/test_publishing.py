"""What readers of a root can see, whatever becomes of a run."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import sagepipe
from jobs.nightly import night as night_module
from jobs.output.lease import Lease
from partitioning.formats.embeddings import as_rows
from partitioning.formats.nights import Root, open_embeddings
from partitioning.io.storage import Folder, is_local
from tests.multi_host.hosts import wait_for
from tests.schedule import Run, schedule_storage


def test_again_unchanged_backfilled_and_replaced(lake):
    first = lake.night(5)
    assert (first["nodes"], first["dim"], first["changes"]) == (600, 16, {"new": 600, "moved": 0, "gone": 0})
    assert json.loads((lake.root / "_latest.json").read_text())["path"] == first["path"]
    assert lake.night(5) | {"seconds": 0} == first | {"seconds": 0}
    assert len(duckdb.read_parquet(f"{first['path']}/*.parquet")) == len(pq.read_table(first["path"])) == 600

    same = lake.night(6)
    assert set(json.loads((lake.root / "date=2026-03-06/_manifest.json").read_text())["stage_seconds"]) == {"reuse"}
    assert (same["follows"], len(pq.read_table(f"{same['path']}/_changes"))) == ("2026-03-05", 0)

    lake.change()
    backfill = lake.night(2)
    assert (lake.latest(), backfill["changes"], os.path.exists(f"{backfill['path']}/_changes")) == (6, None, False)
    with pytest.raises(sagepipe.InputError, match=r"another edge table.*--overwrite"):
        lake.night(6)
    assert lake.night(6, overwrite=True)["changes"]["moved"] > 0
    assert (lake.latest(), lake.days()) == (6, [2, 5, 6])
    assert len(pq.read_table(lake.root)) == 3 * 600
    assert len((lake.root / "_metrics.jsonl").read_text().splitlines()) == 4
    assert sagepipe.info(lake.root)["nights"] == ["2026-03-02", "2026-03-05", "2026-03-06"]


def test_keep_removes_only_old_nights_that_are_all_ours(lake, trained):
    sagepipe.embed(graph=trained / "graph", model=lake.model, out=lake.root / "date=2026-03-01")
    (lake.root / "notes.txt").write_text("mine")
    for day in (2, 3, 4):
        lake.night(day)
    (lake.root / "date=2026-03-03" / "_index.faiss").write_text("mine")
    lake.night(5, keep=1)
    assert (lake.days(), (lake.root / "notes.txt").exists()) == ([1, 3, 5], True)
    with pytest.raises(sagepipe.InputError, match="did not write"):
        lake.night(1, overwrite=True)


def start(lake, root, day, *flags):
    tables = "--nodes", lake.tables["nodes"], "--edges", lake.tables["edges"], "--model", lake.model
    words = *tables, "--root", root, "--date", f"2026-03-{day:02}", *flags
    return subprocess.Popen(
        [sys.executable, "-m", "sagepipe", "nightly", *map(str, words)], stderr=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_a_second_run_is_refused_and_a_paused_one_cannot_publish(lake):
    lake.night(1)
    lake.change()
    paused = start(lake, lake.root, 2, "--lock-seconds", 2)
    try:
        wait_for(lambda: any(lake.root.glob("_work/*/graph/*/edges")), "partitioning", pause=0.005)
        paused.send_signal(signal.SIGSTOP)
        with pytest.raises(sagepipe.BusyError):
            lake.night(3)
        time.sleep(2.2)
        lake.night(3)
    finally:
        paused.send_signal(signal.SIGCONT)
    assert "took over" in paused.communicate()[1]
    assert (paused.returncode, lake.latest(), lake.days()) == (4, 3, [1, 3])


def test_a_pause_just_after_the_check_cannot_move_the_pointer(tmp_path, monkeypatch):
    with pytest.raises(sagepipe.BusyError), Lease(Folder(tmp_path), 60) as stale:
        monkeypatch.setattr(Lease, "_refuse_if_held", lambda *_: None)
        monkeypatch.setattr(stale, "check", lambda: Lease(Folder(tmp_path), 60).__enter__().__exit__(None, None, None))
        stale.write("_latest.json", b"{}")
    assert not (tmp_path / "_latest.json").exists()


def all_vectors(embeddings):
    batches = list(embeddings.batches(["id", "embedding"]))
    order = np.concatenate([batch["id"] for batch in batches]).argsort()
    return np.concatenate([as_rows(batch["embedding"]) for batch in batches])[order]


@pytest.fixture
def roots(lake, store, request, monkeypatch):
    """Gives new roots, each with the nights 1 and 2 of a small graph, where the test schedules the runs."""
    base = Folder(lake.folder / "roots" if store == "local" else request.getfixturevalue("s3"))
    monkeypatch.setattr(night_module, "write_report", lambda *_: None)
    for day in (1, 2):
        lake.night(day, root=(base / "first").url)
    files = (base / "first").files()
    schedule_storage(monkeypatch, store == "local")

    def copies():
        for number in itertools.count():
            for name in files:
                (base / "first").copy(name, base / str(number))
            yield base / str(number)

    return copies()


def assert_whole(root, expected):
    """Readers find only whole nights, by the pointer or by their manifests."""
    assert sagepipe.info(root.url, verify=True)["nights"]
    np.testing.assert_array_equal(all_vectors(open_embeddings(root)), expected)
    if is_local(root.url):
        assert len(pq.read_table(root.url)) == 600 * len(Root(root).dates())


@pytest.mark.parametrize(
    ("store", "moments"),
    [("local", 2), pytest.param("local", 5, marks=pytest.mark.long), pytest.param("s3", 1, marks=pytest.mark.long)],
)
@pytest.mark.parametrize("fate", ["killed", "paused"])
@pytest.mark.parametrize("day", [2, 3], ids=["replacing a night", "adding one"])
def test_a_run_that_stops_at_any_call_to_storage(lake, roots, moments, full, day, fate):
    def start(root, day, **settings):
        return Run(lambda: lake.night(day, root=root.url, keep=2, quiet=True, **settings))

    calls = start(root := next(roots), day, overwrite=True).advance().calls
    expected = all_vectors(open_embeddings(root))
    tried = 4 * moments if full else moments
    draws = random.Random(f"{fate} {day} {moments}")
    for moment in draws.sample(range(calls // 10, calls), min(tried, calls - calls // 10)):
        stopped = start(root := next(roots), day, overwrite=True).advance(moment)
        if fate == "killed":
            stopped.kill()
        assert_whole(root, expected)
        follows = start(root, 4).advance().result["follows"]
        assert follows in ("2026-03-02", f"2026-03-{day:02}")
        holds = not stopped.ended and moment > 20
        stopped.advance()
        assert_whole(root, expected)
        if holds or fate == "killed":
            assert Root(root).dates() == [follows, "2026-03-04"]
            kept = {name.split("/")[0] for name in root.files()}
            assert kept == {f"date={follows}", "date=2026-03-04", "_inputs", "_latest.json", "_metrics.jsonl"}
