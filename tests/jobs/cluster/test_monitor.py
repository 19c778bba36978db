"""What the driver makes of its workers' messages. test_launcher.py has real workers send them."""

import errno
import logging
import pickle

import pytest

import sagepipe
from jobs.cluster import monitor as watching
from jobs.cluster.bootstrap import error_lines
from jobs.cluster.messages import GroupFailed, GroupStopped, Heartbeat, Logged, Raised, Returned, Started
from partitioning.io.events import listening
from partitioning.io.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(watching, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


def started(verbose=False, last_errors=str):
    watch = watching.WorkerMonitor(100, verbose, last_errors)
    watch.take([Started(rank, 3, f"host{rank}") for rank in range(3)])
    return watch


def error(rank, value):
    return Raised(rank, f"{type(value).__name__}: {value}", pickle.dumps(value))


@pytest.mark.parametrize("verbose", [False, True])
def test_the_first_worker_speaks_for_all_but_every_warning_is_shown(said, verbose):
    lines = [(0, logging.INFO, "a"), (1, logging.INFO, "a"), (2, logging.WARNING, "b"), (0, logging.WARNING, "b")]
    started(verbose).take([Logged(*line) for line in lines])
    quiet = ["a", "b (worker 2 on host2)"]
    assert said.messages == (["a", "a (worker 1 on host1)", quiet[1], "b"] if verbose else quiet)


def test_a_workers_event_is_emitted_on_the_driver():
    heard = []
    with listening(Progress, heard.append):
        started().take([Progress("epoch 1", 3, 10)])
    assert heard == [Progress("epoch 1", 3, 10)]


def test_a_machine_without_our_code_is_named_even_before_its_worker_has_started():
    with pytest.raises(sagepipe.InputError, match=r"Worker 1 cannot import its code \(No module named 'jobs'"):
        watching.WorkerMonitor(100, False, str).take([error(1, ModuleNotFoundError("No module named 'jobs'"))])


@pytest.mark.parametrize("lasting", [sagepipe.InputError("bad"), OSError(errno.ENOSPC, "full"), PermissionError()])
def test_a_fault_that_would_repeat_is_raised_as_itself(lasting):
    with pytest.raises(type(lasting)):
        started().take([error(1, RuntimeError("no news")), error(2, lasting)])


def test_the_cause_is_a_death_or_else_the_first_error(tmp_path):
    (tmp_path / "worker.err").write_text("loading\nwhat():  NCCL watchdog: ncclRemoteError\n  frame 1\n")
    watch = started(last_errors=lambda worker: error_lines(f"{tmp_path}/*"))
    assert "Ray said: no port" in watch.why_lost("no port", {})
    watch.take([error(2, RuntimeError("NCCL error\nLast error: no route")), error(0, RuntimeError("closed by peer"))])
    assert watch.why_lost("", {}).endswith("worker 2 on host2: RuntimeError: NCCL error\nLast error: no route")
    lost = watch.why_lost("", {1: "The actor died"})
    assert lost.endswith("worker 1 on host1 died. Its log ends with:\nwhat():  NCCL watchdog: ncclRemoteError")
    assert "short of memory" in watch.why_lost("", {1: "killed due to the node running low on memory"})


def test_a_failure_counts_once_and_a_resize_not_at_all(said):
    watch = started()
    late = [error(0, RuntimeError("closed by peer")), Heartbeat(2, 0, []), Returned(1)]
    (cause,) = watch.take([GroupFailed({1: ""}), GroupFailed({0: "", 1: ""}), GroupStopped(), *late])
    assert "worker 1 on host1 died" in cause
    assert not watch.take([Started(0, 1, "host0"), GroupStopped()])
    watch.take([Started(0, 2, "host0"), Started(1, 2, "host0"), Returned(1)])
    assert not watch.finished
    watch.take([Returned(0, 7), GroupStopped()])
    assert (watch.finished, watch.result) == (True, 7)
    assert said.messages[-1] == "The number of workers changes from 1 to 2."


def test_one_slow_worker_may_take_hours_and_a_stuck_one_is_named_first(clock):
    watch = started()

    def beat(work):
        clock[0] += 10
        watch.take(
            [Heartbeat(0, 0, ["all_reduce"]), Heartbeat(1, work, ["read", "load"]), Heartbeat(2, 0, ["all_reduce"])]
        )
        return watch.stall()

    assert not any(beat(work) for work in range(1000))
    assert not any(beat(999) for _ in range(9))
    assert beat(999).endswith("worker 1 on host1 is in read < load; worker 0 on host0, like 1 more, is in all_reduce.")
    clock[0] += 60
    assert "does not answer" in watch.stall()
