"""What readers of a root can see, whatever becomes of a run."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import sagepipe
from jobs.lease import Lease
from jobs.nightly.root import Root, open_embeddings
from partitioning.embeddings import as_rows
from partitioning.storage import Folder
from tests.cluster.hosts import wait_for
from tests.graphs import read_embeddings


def test_again_unchanged_backfilled_and_replaced(lake):
    first = lake.night(5)
    assert (first["nodes"], first["dim"], first["changes"]) == (600, 16, {"new": 600, "moved": 0, "gone": 0})
    assert json.loads((lake.root / "_latest.json").read_text())["path"] == first["path"]
    assert lake.night(5) | {"seconds": 0} == first | {"seconds": 0}

    same = lake.night(6)
    assert os.path.samefile(*(f"{night['path']}/part-00000.parquet" for night in (first, same)))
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


def test_a_second_run_is_refused_and_a_paused_one_cannot_publish(lake):
    lake.night(1)
    lake.change()
    paused = start(lake, lake.root, 2, "--lock-seconds", 2)
    try:
        wait_for(lambda: any(lake.root.glob("_work/*/graph/_manifest.json")), "partitioning", pause=0.005)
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
    with Lease(Folder(tmp_path), 60) as stale:
        monkeypatch.setattr(Lease, "_refuse_if_held", lambda *_: None)
        monkeypatch.setattr(stale, "check", lambda: Lease(Folder(tmp_path), 60).__enter__().__exit__())
        with pytest.raises(FileNotFoundError):
            stale.replace("_latest.json", b"{}")
    assert not (tmp_path / "_latest.json").exists()


def whole(embeddings):
    batches = list(embeddings.batches(["id", "embedding"]))
    order = np.concatenate([batch["id"] for batch in batches]).argsort()
    return np.concatenate([as_rows(batch["embedding"]) for batch in batches])[order]


KILLED_AT_A_WRITE = """
import itertools, os, signal, sys
from partitioning.storage import Folder
import sagepipe

count, fatal = itertools.count(1), int(sys.argv.pop(1))

def mortal(function):
    def call(*args):
        if next(count) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args)
    return call

os.rename, os.replace = mortal(os.rename), mortal(os.replace)
Folder.writing, Folder.copy, Folder.remove = map(mortal, [Folder.writing, Folder.copy, Folder.remove])
try:
    sagepipe.main()
finally:
    print(next(count))
"""


@pytest.mark.parametrize("store", ["local", "s3"])
def test_killed_at_random_moments(lake, request, full, store):
    """A moment is one of the run's changes to the store. Half are among the last, which publish and prune."""
    root = lake.root if store == "local" else request.getfixturevalue("s3")

    def run(day, fatal):
        lake.change()
        flags = "--nodes", lake.tables["nodes"], "--edges", lake.tables["edges"], "--model", lake.model, "--root", root
        flags += "--date", f"2026-03-{day:02}", "--keep", 1
        return subprocess.run(
            [sys.executable, "-c", KILLED_AT_A_WRITE, *map(str, (fatal, "nightly", *flags))], capture_output=True
        )

    lake.night(1, root=root)
    changes, moments = int(run(2, 0).stdout.split()[-1]), random.Random(0)
    for day in range(3, 13 if full else 5):
        late = changes - (12 if store == "local" else 65)
        assert run(day, moments.randrange(late if day % 2 else 1, changes - 1)).returncode == -signal.SIGKILL
        assert whole(open_embeddings(Folder(root))).shape == (600, 16)
        if store == "local":
            assert len(pq.read_table(root)) == 600 * len(lake.days())
        assert lake.night(day, root=root, keep=1)["follows"] == f"2026-03-{day - 1:02}"
        assert Root(Folder(root)).nights() == [f"2026-03-{day:02}"]
        assert {name.split("/")[0] for name in Folder(root).files()} == {
            f"date=2026-03-{day:02}",
            "_latest.json",
            "_metrics.jsonl",
        }
        unbroken = lake.night(day, root=lake.folder / "unbroken")["path"]
        np.testing.assert_array_equal(whole(open_embeddings(Folder(root))), read_embeddings(unbroken)[1])
