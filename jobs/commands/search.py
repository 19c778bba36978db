"""Trains a list of candidates, stops the poor ones early, and ranks them. `tune` and the race both do that."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jobs.cluster.rungs import FIRST_RUNG_STEPS, Rungs
from jobs.cluster.trials import Outcome, Pool, Trial
from jobs.common import Result
from jobs.common.flags import as_flags
from partitioning.formats.manifest import ModelManifest
from partitioning.io import fingerprint, log
from partitioning.io.tasks import finished, perform
from pipeline.config.settings import TrainSettings

if TYPE_CHECKING:
    from pipeline.config.plan import RunPlan
    from pipeline.config.recipes import Flags
    from pipeline.config.train_spec import TrainSpec

Record = dict[str, Any]
"""How a trial went, as JSON values. A model's manifest keeps these."""

_FOR_RESUMING = ("at", "merit", "progress", "end")  # in a trial's record, but not in the result


class Search:
    """The trials of one job. Each leaves a receipt when it ends, and checkpoints before, so a search resumes.

    Args:
        plan: The job's, with the user's own flags alone.
        spec: What that plan would ask of the workers. Every trial has its folders and its deadline.
        candidates: For each trial, the flags that it adds to the user's.
    """

    needs_validation = True  # whether a graph without a validation split is refused
    failures_at_first = 3  # if so many trials fail before any has ended, the input is at fault

    def __init__(self, plan: "RunPlan", spec: "TrainSpec", candidates: list["Flags"]) -> None:
        self._plan = plan
        self._spec = spec
        self._candidates = dict(enumerate(candidates, 1))  # by the trial's number
        self._running: dict[int, Flags] = {}  # the flags of the trials that have begun
        self._records: list[Record] = []  # of those that have ended
        self._errors: list[BaseException] = []
        self._rungs = Rungs()
        self._started = time.monotonic()

    def run(self, new_pool: Callable[[], Pool], minutes: float | None = None) -> list[Record]:
        """Returns a record of each trial, the best first. After any `minutes`, trials end with their epoch."""
        missing = []
        for number in self._candidates:
            receipt = finished(self._spec.out, self._task(number))
            if receipt:
                self._remember(receipt.result)
            else:
                missing.append(number)
        if self._records:
            log.info("Resuming after %d trials.", len(self._records))

        seconds_spent = max((record["at"] for record in self._records), default=0.0)
        seconds_left = 60 * minutes - seconds_spent if minutes else None
        if missing and (seconds_left is None or seconds_left > 0):
            pool = new_pool()
            self._started = time.monotonic() - seconds_spent
            pool.run(self._trials(missing), seconds_left, self._on_end, self._rungs)

        if self._errors and all(record["merit"] is None for record in self._records):
            raise self._errors[0]
        ranked = sorted(self._records, key=_rank)
        return [{key: value for key, value in record.items() if key not in _FOR_RESUMING} for record in ranked]

    def spec_with(self, flags: "Flags") -> "TrainSpec":
        """Returns what the workers get for a trial. With the best one's flags, training goes on from its checkpoint."""
        spec = self._plan.with_overrides(flags).spec(self._spec.out, self._spec.checkpoints, self._spec.minutes)
        return dataclasses.replace(spec, started=self._spec.started)

    def _begin(self, number: int) -> "Flags | None":
        """Returns the flags of a trial whose turn has come, or None if it is not to run."""
        return self._candidates[number]

    def _first_rung(self, flags: "Flags") -> float:
        """Returns the steps after which a trial is first compared with the others."""
        return FIRST_RUNG_STEPS

    def _title(self, number: int) -> str:
        return f"Trial {number}"

    def _trials(self, numbers: list[int]) -> Iterator[Trial]:
        machine = self._plan.request.on_workers()
        for number in numbers:
            if len(self._errors) >= self.failures_at_first and not self._records:
                return
            flags = self._begin(number)
            if flags is None:
                continue
            self._running[number] = flags
            self._rungs.enter(number, self._first_rung(flags))
            yield number, functools.partial(_on_worker, self.spec_with(flags), machine, self.needs_validation)

    def _on_end(self, number: int, outcome: Outcome) -> None:
        if outcome.error:
            self._errors.append(outcome.error)
            log.info("%s failed: %s", self._title(number), outcome.error)
        if outcome.error and not self._records:  # the input may be at fault, and be mended before the next try
            return
        record = self._new_record(number, self._running[number], outcome)
        if outcome.status != "out of time":  # with more minutes, that one goes on from its checkpoint
            record = perform(self._spec.out, self._task(number), lambda: record).result
        self._remember(record)
        if outcome.best:
            score = record["val"][outcome.best.metric]
            log.info(
                f"{self._title(number)}, {outcome.status} at epoch {len(outcome.epochs)}: "
                f"best validation score {score:.4f}, with {as_flags(record['settings']) or 'the defaults'}"
            )

    def _new_record(self, number: int, flags: "Flags", outcome: Outcome) -> Record:
        best = outcome.best
        val = (best.epoch.val if best else None) or {}
        return {
            "trial": number,
            "status": outcome.status,
            "val": {metric: score for metric, score in val.items() if score is not None},
            "epochs": len(outcome.epochs),
            "seconds": round(sum(ended.epoch.seconds for ended in outcome.epochs), 3),
            "settings": flags,
            "merit": best.merit if best else None,
            "progress": outcome.progress,
            "end": vars(outcome.end) if outcome.end else None,
            "at": time.monotonic() - self._started,
        }

    def _remember(self, record: Record) -> None:
        """Keeps the record of a trial that has ended, against which the later ones must compete."""
        self._records.append(record)
        self._rungs.enter(record["trial"], self._first_rung(record["settings"]))
        for point in record["progress"]:
            self._rungs.may_go_on(record["trial"], point["steps"], point["merit"])

    def _task(self, number: int) -> str:
        """Names a trial's receipt. Another release may have had other flags under the same number."""
        return f"trial-{number}-{fingerprint(self._candidates[number])[:8]}"


def deciding_settings(model: ModelManifest, request: TrainSettings) -> "Flags":
    """Returns the settings with which `train` makes the model of a search's best trial, without any search."""
    given = request.given & request.values(TrainSettings).keys()
    names = [*sorted(given), *model.trials[0]["settings"]]
    return {name: model.settings[name] for name in names if name != "preset" and model.settings[name] is not None}


def search_result(model: ModelManifest, request: TrainSettings) -> Result:
    """Returns what a search adds to the result of training."""
    settings = deciding_settings(model, request)
    return {"settings": settings, "flags": as_flags(settings), "trials": model.trials}


def _rank(record: Record) -> tuple[float, int]:
    """Sorts trials from the best to those without a score. Of equal ones, the earlier comes first."""
    merit = -math.inf if record["merit"] is None else record["merit"]
    return -merit, record["trial"]


def _on_worker(*arguments: Any) -> None:
    from pipeline.workflows.train import try_settings

    try_settings(*arguments)
