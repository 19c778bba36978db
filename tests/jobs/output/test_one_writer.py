"""Whichever runs are paused, killed or overwritten, and wherever, a finished output is one run's and is whole."""

import itertools
import random

import pytest

from jobs.common.settings import OutputSettings
from jobs.output.produce import produce
from partitioning.formats.embeddings import part_file
from partitioning.formats.manifest import EmbeddingsManifest, is_finished
from partitioning.io.errors import InputError
from partitioning.io.storage import TOMBSTONE, Folder, is_local
from partitioning.io.tasks import StageRunner
from tests.schedule import Run, schedule_storage

PARTS = {"a": 3, "b": 2, "c": 1}


pytestmark = pytest.mark.parametrize(
    ("store", "stride"),  # a run is stopped at one in every `stride` of its calls to storage
    [("local", 4), pytest.param("local", 1, marks=pytest.mark.long), pytest.param("s3", 31, marks=pytest.mark.long)],
)


@pytest.fixture
def places(request, store, tmp_path, monkeypatch):
    """New folders, on one store."""
    root = Folder(tmp_path if store == "local" else request.getfixturevalue("s3"))
    schedule_storage(monkeypatch, store == "local")
    return (root / str(number) for number in itertools.count())


def start(out, job, overwrite=True, fails=False):
    def make(work):
        stages = StageRunner(work.staged, lambda tasks: (task() for task in tasks))
        parts = [(part_file(number),) for number in range(PARTS[job])]
        stages.run("write", lambda _, name: work.staged.write(name, f"{job} {name}".encode()), parts)
        if fails:
            raise InputError("bad input")
        about = {"nodes": 0, "dim": 1, "files": [], "graph": "", "model": job, "space": "", "rotated": False}
        return EmbeddingsManifest(**about, contents=stages.written)

    return Run(lambda: produce(out, EmbeddingsManifest, {"job": job}, OutputSettings(overwrite=overwrite), make))


def finished_job(out):
    """Whose result a reader finds, if any. All that lies there as Parquet must then be that job's."""
    if not is_finished(out):
        parts = [out.read(name) for name in out.files() if name.endswith(".parquet")]
        assert len({data[:1] for data in parts if not data.startswith(TOMBSTONE)}) <= 1
        return None
    job = EmbeddingsManifest.read(out).model
    found = {name: out.read(name).decode() for name in out.files() if name.endswith(".parquet")}
    assert found == {part_file(number): f"{job} {part_file(number)}" for number in range(PARTS[job])}
    return job


def assert_tidy(out, job):
    assert start(out, job, overwrite=False).advance().result.model == finished_job(out) == job
    kept = [name for name in out.files() if not name.startswith("_lock/")]  # the next holder clears a dead run's claim
    assert kept == ["_job.json", "_manifest.json", *map(part_file, range(PARTS[job]))]


def moments(places, stride, full):
    """Folders that hold a's result, each with a run of b that is overwriting it, paused before another of its calls."""

    def paused(calls):
        start(out := next(places), "a").advance()
        return out, start(out, "b").advance(calls)

    _, whole = paused(float("inf"))
    assert whole.calls > 50
    return map(paused, range(0, whole.calls, max(stride // 3, 1) if full else stride))


def test_a_paused_run_changes_nothing_that_its_successor_finished(places, stride, full):
    for out, stale in moments(places, stride, full):
        holds = any(name.endswith(".claim") for name in (out / "_lock").names())
        assert start(out, "c").advance().result.model == "c"
        while not stale.ended:
            stale.advance(1 if holds and is_local(out.url) else 40)
            assert finished_job(out) == "c" or not holds
        assert_tidy(out, finished_job(out))


def test_a_killed_overwrite_leaves_the_old_result_or_the_new(places, stride, full):
    found = set()
    for out, run in moments(places, stride, full):
        run.kill()
        finished_job(out)
        assert "bad input" in str(start(out, "c", fails=True).advance().error)
        found.add(finished_job(out))
        start(out, "b").advance()
        assert_tidy(out, "b")
    assert found == {"a", "b"}


def test_runs_in_any_order(places, stride, full):
    for seed in range((240 if full else 62) // stride):
        out = next(places)
        rng = random.Random(seed)
        runs = []
        start(out, "a").advance()
        for _ in range(14):
            if not runs or rng.random() < 0.3:
                runs.append(start(out, rng.choice("abc"), overwrite=rng.random() < 0.8))
            run = runs[-1] if rng.random() < 0.6 else rng.choice(runs)
            run.kill() if rng.random() < 0.1 else run.advance(rng.choice([1, 3, 10, 30, 60]))
            finished_job(out)
        for run in rng.sample(runs, len(runs)):
            run.advance()
            finished_job(out)
        start(out, "c", fails=True).advance()
        assert finished_job(out), f"seed {seed} lost both the old result and the new"
