"""Runs the trials of a search side by side on Ray or one after another, and stops the poor ones early."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from jobs.cluster.connect import import_ray
from jobs.cluster.rungs import Rungs
from partitioning.io import InputError, SagepipeError, log
from partitioning.io.errors import UnfitSettingsError
from partitioning.io.events import listening
from pipeline.training.events import EpochEnded, TrialEnded

_NO_MERIT = -1e300  # in place of an undefined score; a record of JSON cannot hold minus infinity

Trial = tuple[int, Callable[[], Any]]
"""A trial's number, and the function that trains it."""

Status = Literal["finished", "stopped", "out of time", "failed", "skipped"]


@dataclass
class Outcome:
    """How one trial went."""

    status: Status
    epochs: list[EpochEnded] = field(default_factory=list)
    error: BaseException | None = None
    end: TrialEnded | None = None

    @property
    def best(self) -> EpochEnded | None:
        """The first of the epochs with the best validation score, if any has one."""
        scored = [ended for ended in self.epochs if ended.merit is not None]
        return max(scored, key=_merit, default=None)

    @property
    def progress(self) -> list[dict[str, Any]]:
        """At the end of each epoch, the "steps" and the best "merit" so far: all that `Rungs` was told."""
        points = []
        merit = _NO_MERIT
        for ended in self.epochs:
            merit = max(merit, _merit(ended))
            points.append({"steps": ended.steps, "merit": merit})
        return points


def _merit(ended: EpochEnded) -> float:
    return _NO_MERIT if ended.merit is None else ended.merit


class _Stopped(BaseException):
    """Unwinds a trial that may not go on. As it is no error, no `except Exception` in the training code catches it."""


def run_trial(train: Callable[[], Any], may_go_on: Callable[[int, float], bool]) -> Outcome:
    """Trains in this process, until the end or until the trial is stopped.

    Args:
        train: Emits `EpochEnded` for every epoch, also for those that it finds in a checkpoint.
        may_go_on: Is asked after each epoch, with the steps and the best merit so far.
    """
    outcome = Outcome("finished")

    def on_epoch(ended: EpochEnded) -> None:
        outcome.epochs.append(ended)
        if not may_go_on(ended.steps, _merit(outcome.best or ended)):
            raise _Stopped

    def on_end(end: TrialEnded) -> None:
        outcome.end = end
        if end.out_of_time:
            outcome.status = "out of time"

    try:
        with listening(EpochEnded, on_epoch), listening(TrialEnded, on_end):
            train()
    except _Stopped:
        outcome.status = "stopped"
    return outcome


@dataclass(frozen=True)
class _Referee:
    """Decides for all workers which trials go on. For a `TrialPool`, it lives in an actor on the driver's machine."""

    rungs: Rungs
    deadline: float

    def may_go_on(self, trial: int, steps: int, merit: float) -> bool:
        return self.rungs.may_go_on(trial, steps, merit) and time.time() < self.deadline


@dataclass(frozen=True)
class _TrialWorker:
    """Runs one trial after another. It lives in an actor, since a new process would take seconds to import torch."""

    threads: int
    verbose: bool

    def run(self, trial: Trial, referee: Any) -> Outcome:
        import ray
        import torch

        torch.set_num_threads(self.threads)
        log.handlers = [logging.StreamHandler() if self.verbose else logging.NullHandler()]
        log.setLevel(logging.INFO)
        log.propagate = False
        number, train = trial

        def may_go_on(steps: int, merit: float) -> bool:
            return bool(ray.get(referee.call.remote("may_go_on", number, steps, merit)))

        try:
            return run_trial(train, may_go_on)
        except Exception as error:
            return Outcome("failed", error=error)


def _in_time(trials: Iterator[Trial], deadline: float) -> Iterator[Trial]:
    """Yields the trials until the deadline, and the first in any case, since a search needs one."""
    yield from itertools.islice(trials, 1)
    yield from itertools.takewhile(lambda _: time.time() < deadline, trials)


@dataclass(frozen=True)
class SerialPool:
    """Runs one trial after another, each on all of a job's workers. One worker is this process, without Ray."""

    run_on_workers: Callable[[Callable[[], Outcome]], Outcome]

    def run(
        self, trials: Iterator[Trial], seconds: float | None, on_end: Callable[[int, Outcome], None], rungs: Rungs
    ) -> None:
        """Takes the arguments of `TrialPool.run`. `seconds` are only for one worker, since several would disagree.

        Each worker gets a copy of the rungs. All see the same scores, so all stop a trial at the same epoch.
        """
        referee = _Referee(rungs, time.time() + (seconds or math.inf))
        for number, train in _in_time(trials, referee.deadline):
            may_go_on = functools.partial(referee.may_go_on, number)
            try:
                outcome = self.run_on_workers(functools.partial(run_trial, train, may_go_on))
            except (InputError, UnfitSettingsError) as error:  # any other is no fault of the trial, and ends the job
                outcome = Outcome("failed", error=error)
            on_end(number, outcome)


@dataclass(frozen=True)
class TrialPool:
    """How many trials run at once, and what each gets."""

    size: int
    threads: int
    gpu: bool
    environment: dict[str, str]
    max_restarts: int
    verbose: bool
    wait_seconds: float = 600

    def run(
        self, trials: Iterator[Trial], seconds: float | None, on_end: Callable[[int, Outcome], None], rungs: Rungs
    ) -> None:
        """Runs each trial on the first worker that is free. Ray runs it again if its process or machine is lost.

        Args:
            trials: They are taken one by one, so which come next may depend on the outcomes so far.
            seconds: After so long no more trials start, and the others stop at the end of their epoch.
            on_end: Gets each trial's number and outcome.
            rungs: Those of the trials that had ended before the search was cut off.
        """
        ray = import_ray()
        from jobs.cluster import remote

        deadline = time.time() + (seconds or math.inf)
        make_referee = functools.partial(_Referee, rungs, deadline)
        referee = remote.start_actor(
            make_referee, self.environment, num_cpus=0, scheduling_strategy=remote.this_machine()
        )
        make_worker = functools.partial(_TrialWorker, self.threads, self.verbose)
        options = {"num_cpus": self.threads, "num_gpus": int(self.gpu)}
        options |= {"max_restarts": -1, "max_task_retries": self.max_restarts}
        workers = [remote.start_actor(make_worker, self.environment, **options) for _ in range(self.size)]
        try:
            self._hand_out(_in_time(trials, deadline), workers, referee, on_end)
        finally:
            for actor in (*workers, referee):
                ray.kill(actor)

    def _hand_out(
        self, trials: Iterator[Trial], workers: list[Any], referee: Any, on_end: Callable[[int, Outcome], None]
    ) -> None:
        """Gives out the trials. A worker gets one only once it has started, since the cluster may never have room."""
        import ray

        from jobs.cluster import remote

        awaited = {worker.ready.remote(): worker for worker in workers}  # by Ray's future of what each is doing
        running: dict[Any, int] = {}  # the numbers of the trials among those
        has_more = True
        while has_more or running:
            done, _ = ray.wait(list(awaited), timeout=None if running else self.wait_seconds)
            if not done:
                raise remote.not_provided("a worker for the trials", self.wait_seconds)
            worker = awaited.pop(done[0])
            if done[0] in running:
                on_end(running.pop(done[0]), _outcome(done[0]))
            else:
                _require_started(done[0])
            trial = next(trials, None)
            has_more = trial is not None
            if trial is None:
                ray.kill(worker)  # a worker that has lost its machine may be waiting for room
                continue
            future = worker.call.remote("run", trial, referee)
            awaited[future] = worker
            running[future] = trial[0]


Pool = SerialPool | TrialPool


def _require_started(future: Any) -> None:
    import ray

    try:
        ray.get(future)
    except ray.exceptions.RayError as error:
        raise SagepipeError(f"A worker for the trials could not start. Ray said: {error}") from None


def _outcome(future: Any) -> Outcome:
    import ray

    try:
        outcome: Outcome = ray.get(future)
    except ray.exceptions.RayError as error:
        lost = f"Its process or machine was lost more often than --max-restarts allows. Ray said: {error}"
        return Outcome("failed", error=SagepipeError(lost))
    return outcome
