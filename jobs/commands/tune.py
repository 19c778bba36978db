"""`sagepipe tune`: tries many settings, and keeps the model of those that do best on validation."""

import csv
import dataclasses
import functools
import io
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.cluster.rungs import Rungs
from jobs.cluster.trials import Outcome, Trial
from jobs.commands.train import Training, TrainInputs, model_result
from jobs.common import Result, job
from jobs.common.flags import as_flags
from jobs.output.produce import produce
from jobs.output.staging import StagingArea
from partitioning.formats.layout import TRIALS, TUNED_SETTINGS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, SagepipeError, log, setting
from partitioning.io.tasks import finished, perform
from pipeline.config.search_space import candidates
from pipeline.config.settings import ThresholdSettings, TrainSettings

_DEFAULT_TRIALS = 20
_MOST_TRIALS = 10_000
_FOR_RESUMING = ("at", "merit", "progress")  # in a trial's record, but not in the result
_NO_SCORE = "No trial reached a validation score. Check that the validation labels are not all alike."
_FAILURES_AT_FIRST = 3  # if so many trials fail before any has scored, the input is at fault


class TuneRequest(TrainInputs):
    trials: int | None = setting(
        "Try so many settings. [default: 20, or no limit with --minutes]", default=None, low=1, high=_MOST_TRIALS
    )
    minutes: float | None = setting(
        "End the search after this long. The best trial is then trained to its end.", default=None, low=0.01, high=10**6
    )


@job(TuneRequest)
def tune(request: TuneRequest) -> Result:
    """Search for the best settings on validation, and write that model. Flags that are given stay fixed.

    Examples:
      sagepipe tune --graph graph --out model --trials 20
      sagepipe tune --graph graph --out model --minutes 30 --workers 8 --dim 128
    """
    out = Folder(request.out)
    training = Training.open(Folder(request.graph), out, request)
    made_from = training.plan.made_from | request.changed(ThresholdSettings)
    count = request.trials
    if not count and not request.minutes:
        count = _DEFAULT_TRIALS
    made_from |= {"--trials": count, "--minutes": request.minutes}
    made_from["set of fixed flags"] = sorted(request.given & request.values(TrainSettings).keys())

    def make(staging: StagingArea) -> ModelManifest:
        trials = _Search(training, out, staging).run(launcher, count, request.minutes)
        best = training.with_overrides(trials[0]["settings"])
        log.info("Trial %d is the best. The model goes on from its checkpoint.", trials[0]["trial"])
        model = dataclasses.replace(best.make(out, launcher, staging), trials=trials, made_from=made_from)
        _write_findings(staging.staged, model)
        return model

    with Launcher(request) as launcher:
        training.log_plan(in_this_process=False)
        model = produce(out, ModelManifest, made_from, request, make)
    settings = _deciding(model)
    return model_result(out, model) | {"settings": settings, "flags": as_flags(settings), "trials": model.trials}


class _Search:
    """The trials of one job. Each leaves a receipt when it ends, and checkpoints before, so a search resumes."""

    def __init__(self, training: Training, out: Folder, staging: StagingArea) -> None:
        self._training = training
        self._out = out
        self._staging = staging
        self._planned: dict[int, dict[str, Any]] = {}  # each trial's settings, by its number
        self._records: list[dict[str, Any]] = []  # of the trials that have ended
        self._errors: list[BaseException] = []
        self._started = time.monotonic()

    def run(self, launcher: Launcher, count: int | None, minutes: float | None) -> list[dict[str, Any]]:
        """Runs up to `count` trials in up to `minutes`, and returns a record of each, the best first."""
        self._planned = dict(enumerate(itertools.islice(self._distinct(), count or _MOST_TRIALS), 1))
        receipts = {number: finished(self._staging.staged, f"trial-{number}") for number in self._planned}
        self._records = [receipt.result for receipt in receipts.values() if receipt]
        if self._records:
            log.info("Resuming after %d trials.", len(self._records))

        missing = [number for number, receipt in receipts.items() if not receipt]
        seconds_spent = max((record["at"] for record in self._records), default=0.0)
        seconds_left = 60 * minutes - seconds_spent if minutes else None
        if missing and (seconds_left is None or seconds_left > 0):
            pool = launcher.trial_pool(self._training.request.device, self._training.urls(self._staging))
            self._started = time.monotonic() - seconds_spent
            pool.run(self._trials(missing), seconds_left, self._record, self._rungs())

        if all(record["merit"] is None for record in self._records):
            raise self._errors[0] if self._errors else SagepipeError(_NO_SCORE)
        ranked = sorted(self._records, key=_rank)
        return [{key: value for key, value in record.items() if key not in _FOR_RESUMING} for record in ranked]

    def _rungs(self) -> Rungs:
        """Returns the rungs with the trials that have ended, against which the others must compete too."""
        rungs = Rungs()
        for record in self._records:
            for point in record.get("progress", []):
                rungs.may_go_on(record["trial"], point["steps"], point["merit"])
        return rungs

    def _distinct(self) -> Iterator[dict[str, Any]]:
        """Yields the flags of each trial, without those that come to the same as an earlier one's."""
        plan = self._training.plan
        fixed = set(self._training.request.given)
        if plan.init_from:  # that model decides the shape
            fixed |= {"preset", "dim", "fanouts"}
        if plan.settings.relation_fanouts:
            fixed.add("fanouts")
        seen = set()
        for values in candidates(plan.objective, fixed, plan.settings.seed):
            key = repr(plan.with_overrides(values).settings)
            if key not in seen:
                seen.add(key)
                yield values

    def _trials(self, numbers: list[int]) -> Iterator[Trial]:
        for number in numbers:
            if len(self._errors) >= _FAILURES_AT_FIRST and not self._records:
                return
            spec = self._training.with_overrides(self._planned[number]).spec(self._out, self._staging)
            yield number, functools.partial(_on_worker, spec, self._training.request.on_workers())

    def _record(self, number: int, outcome: Outcome) -> None:
        if outcome.error:
            self._errors.append(outcome.error)
            log.info("Trial %d failed: %s", number, outcome.error)
        if outcome.error and not self._records:  # the input may be at fault, and be mended before the next try
            return
        best = outcome.best
        val = (best.epoch.val if best else None) or {}
        record = {
            "trial": number,
            "status": outcome.status,
            "val": {metric: score for metric, score in val.items() if score is not None},
            "epochs": len(outcome.epochs),
            "seconds": round(sum(ended.epoch.seconds for ended in outcome.epochs), 3),
            "settings": self._planned[number],
            "merit": best.merit if best else None,
            "progress": outcome.progress,
            "at": time.monotonic() - self._started,
        }
        receipt = perform(self._staging.staged, f"trial-{number}", lambda: record)
        self._records.append(receipt.result)
        if best:
            flags = as_flags(self._planned[number]) or "the defaults"
            log.info(
                f"Trial {number}, {outcome.status} at epoch {len(outcome.epochs)}: "
                f"best validation score {val[best.metric]:.4f}, with {flags}"
            )


def _rank(record: dict[str, Any]) -> tuple[float, int]:
    """Sorts trials from the best to those without a score. Of equal ones, the earlier comes first."""
    merit = -math.inf if record["merit"] is None else record["merit"]
    return -merit, record["trial"]


def _deciding(model: ModelManifest) -> dict[str, Any]:
    """Returns the flags that give `train` this model, by the names of its arguments."""
    names = [*model.made_from.get("set of fixed flags", []), *model.trials[0]["settings"]]
    return {name: model.settings[name] for name in names if model.settings[name] is not None}


def _write_findings(out: Folder, model: ModelManifest) -> None:
    import yaml

    out.write(TUNED_SETTINGS, yaml.safe_dump(_deciding(model), default_flow_style=None).encode())
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["trial", f"val_{model.metric}", "status", "epochs", "seconds", "flags"])
    for trial in model.trials:
        score = trial["val"].get(model.metric)
        flags = as_flags(trial["settings"])
        writer.writerow([trial["trial"], score, trial["status"], trial["epochs"], trial["seconds"], flags])
    out.write(TRIALS, text.getvalue().encode())


def _on_worker(*arguments: Any) -> None:
    from pipeline.workflows.train import try_settings

    try_settings(*arguments)
