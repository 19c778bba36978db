import functools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pipeline.config.settings import CacheSettings, WorkerSettings
from pipeline.stores import cache_entry
from pipeline.stores.cache import Cache
from tests.worker_group import on_worker_group

ROWS = np.arange(10_000, dtype=np.int32)


def built(cache, key):
    """Reads an entry, and says whether it had to be built."""
    calls = []

    def build():
        calls.append(key)
        return [{"rows": ROWS[:10]}, {"rows": ROWS[10:]}]

    np.testing.assert_array_equal(cache.get(key, ROWS.nbytes, build)["rows"], ROWS)
    return bool(calls)


def test_the_entry_used_longest_ago_is_evicted(tmp_path):
    settings, builds = CacheSettings(cache_dir=tmp_path, cache_gb=2.5e-9 * ROWS.nbytes), []
    for key in "abacab":
        builds.append(built(Cache(settings), key))
        for rows in tmp_path.rglob("rows"):  # a minute passes
            os.utime(rows.parent, (rows.parent.stat().st_mtime - 60,) * 2)
    assert builds == [True, True, False, True, False, True]
    assert len(list(tmp_path.rglob("rows"))) == 2


def test_what_a_running_job_has_used_is_evicted_by_no_job(tmp_path):
    settings = CacheSettings(cache_dir=tmp_path, cache_gb=0)
    running = Cache(settings)
    assert [built(running, "a"), built(running, "b"), built(Cache(settings), "c")] == [True] * 3
    assert [built(running, "a"), built(running, "b")] == [False] * 2
    del running
    assert [built(Cache(settings), key) for key in "ca"] == [True] * 2


def test_workers_check_an_entry_at_the_same_time(tmp_path, monkeypatch):
    built(Cache(settings := CacheSettings(cache_dir=tmp_path)), "a")
    both, checksum = threading.Barrier(2, timeout=20), cache_entry._checksum
    monkeypatch.setattr(cache_entry, "_checksum", lambda array: (both.wait(), checksum(array))[1])
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: built(Cache(settings), "a"), range(2))) == [False, False]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rows", lambda data: data[:100]),
        ("rows", lambda data: data[:100] + b"\xff" + data[101:]),
        ("index.json", lambda data: data[:20]),
        ("index.json", lambda data: data.replace(b"10000", b"9999")),
    ],
    ids=["rows cut off", "byte changed", "index cut off", "shape changed"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, said, name, damage):
    cache = Cache(CacheSettings(cache_dir=tmp_path))
    assert built(cache, "a")
    (file,) = tmp_path.rglob(name)
    file.write_bytes(damage(file.read_bytes()))
    assert [built(cache, "a"), built(cache, "a")] == [True, False]
    assert "damaged" in said.text


def test_a_build_that_fails_leaves_no_entry(tmp_path):
    def build():
        yield {"rows": ROWS[:10]}
        raise OSError("lost")

    cache = Cache(CacheSettings(cache_dir=tmp_path))
    with pytest.raises(OSError, match="lost"):
        cache.get("a", ROWS.nbytes, build)
    assert not list(tmp_path.rglob("rows"))
    assert built(cache, "a")


@pytest.mark.parametrize("pattern", ["*", "*/*/rows"], ids=["all of it", "one file"])
def test_a_cache_that_is_deleted_in_mid_build_is_filled_again(tmp_path, pattern):
    patterns = [pattern]

    def build():
        yield {"rows": ROWS[:10]}
        for path in tmp_path.glob(patterns.pop()) if patterns else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield {"rows": ROWS[10:]}

    np.testing.assert_array_equal(Cache(CacheSettings(cache_dir=tmp_path)).get("a", ROWS.nbytes, build)["rows"], ROWS)


def churn(folder):
    """Each job's entries push out the other's."""
    settings, rank = WorkerSettings(cache_dir=folder, cache_gb=1e-4), torch.distributed.get_rank()
    for turn in range(150):
        rows = np.full(10_000, key := turn * (rank + 1) % 7, np.int32)
        np.testing.assert_array_equal(
            Cache(settings).get(key, rows.nbytes, lambda rows=rows: [{"rows": rows}])["rows"], rows
        )


def test_two_jobs_build_and_evict_one_cache(tmp_path):
    with on_worker_group(2) as group:
        group.run(functools.partial(churn, tmp_path))
    assert len(list((tmp_path / "arrays-1").iterdir())) <= 4
