"""`sagepipe tune`: tries many settings, and keeps the model of those that do best on validation."""

import csv
import dataclasses
import functools
import io
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.cluster.trials import Outcome
from jobs.commands.train import Training, TrainRequest, model_result
from jobs.common import Result, job
from jobs.common.flags import as_flags
from jobs.output.produce import produce
from jobs.output.staging import StagingArea
from jobs.report.tracking import local_track_dir
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, SagepipeError, log, setting
from partitioning.io.tasks import finished, perform
from pipeline.config.search_space import candidates
from pipeline.config.settings import LOWER_IS_BETTER, ThresholdSettings, TrainSettings

_TRIALS = 20
_FOR_RESUMING = ("at", "merit", "progress")  # in a trial's record, but not in the result
_NO_SCORE = "No trial reached a validation score. Check that the validation labels are not all alike."
_FAILURES_AT_FIRST = 3  # if so many trials fail before any has scored, the input is at fault


class TuneRequest(TrainRequest):
    trials: int | None = setting(
        "Try so many settings. [default: 20, or no limit with --minutes]", default=None, low=1, high=10_000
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
    local_track_dir(request.track_dir)  # it is refused now, and not after the search
    training, out = Training.open(Folder(request.graph), Folder(request.out), request), Folder(request.out)
    made_from = training.made_from | request.changed(ThresholdSettings)
    made_from |= {"--trials": request.trials or (None if request.minutes else _TRIALS), "--minutes": request.minutes}
    fixed = request.given | ({"degree_features"} if "no_degree_features" in request.given else set())
    made_from["set of fixed flags"] = sorted(fixed & training.settings.values(TrainSettings).keys())

    def make(staging: StagingArea) -> ModelManifest:
        trials = _Search(training, out, staging).run(launcher, made_from["--trials"], request.minutes)
        best = training.trying(trials[0]["settings"])
        log.info("Trial %d is the best. The model goes on from its checkpoint.", trials[0]["trial"])
        model = dataclasses.replace(best.make(out, launcher, staging), trials=trials, made_from=made_from)
        _write_findings(staging.staged, model)
        return model

    with Launcher(request) as launcher:
        model = produce(out, ModelManifest, made_from, request, make)
    settings = _deciding(model)
    return model_result(out, model) | {"settings": settings, "flags": as_flags(settings), "trials": model.trials}


class _Search:
    """The trials of one job. Each leaves a receipt when it ends, and checkpoints before, so a search resumes."""

    def __init__(self, training: Training, out: Folder, staging: StagingArea) -> None:
        self._training, self._out, self._staging = training, out, staging
        self._records: list[dict[str, Any]] = []
        self._values: dict[int, dict[str, Any]] = {}
        self._errors: list[BaseException] = []
        self._started = time.monotonic()

    def run(self, launcher: Launcher, count: int | None, minutes: float | None) -> list[dict[str, Any]]:
        """Returns a record of each trial, the best first."""
        planned = list(itertools.islice(self._distinct(), count or 10_000))
        receipts = [finished(self._staging.staged, f"trial-{number}") for number in range(1, len(planned) + 1)]
        self._records, self._values = [each.result for each in receipts if each], dict(enumerate(planned, 1))
        spent = max((record["at"] for record in self._records), default=0.0)
        left = minutes and 60 * minutes - spent
        if self._records:
            log.info("Resuming after %d trials.", len(self._records))
        if not all(receipts) and (left is None or left > 0):
            pool = launcher.trial_pool(self._training.request.device, self._training.urls(self._staging))
            self._started, numbers = time.monotonic() - spent, [n for n, each in enumerate(receipts, 1) if not each]
            earlier = [record.get("progress", []) for record in self._records]
            pool.run(self._functions(numbers), left, self._record, earlier)
        if not any(record["merit"] is not None for record in self._records):
            raise self._errors[0] if self._errors else SagepipeError(_NO_SCORE)
        self._records.sort(key=lambda record: (record["merit"] is None, -(record["merit"] or 0), record["trial"]))
        return [{key: value for key, value in each.items() if key not in _FOR_RESUMING} for each in self._records]

    def _distinct(self) -> Iterator[dict[str, Any]]:
        """Yields the flags of each trial, without those that come to the same as an earlier one's."""
        from pipeline.config.train_spec import choose_objective

        training, seen = self._training, set[str]()
        fixed = set(training.request.given) | ({"preset", "dim", "fanouts"} if training.start else set())
        fixed |= {"fanouts"} if training.settings.relation_fanouts else set()
        for values in candidates(choose_objective(training.settings, training.graph), fixed, training.settings.seed):
            if (key := repr(training.trying(values).settings)) not in seen:
                seen.add(key)
                yield values

    def _functions(self, numbers: list[int]) -> Iterator[tuple[int, Callable[[], Any]]]:
        for number in numbers:
            if len(self._errors) >= _FAILURES_AT_FIRST and not self._records:
                return
            spec = self._training.trying(self._values[number]).spec(self._out, self._staging)
            yield number, functools.partial(_on_worker, spec, self._training.request.on_workers())

    def _record(self, number: int, outcome: Outcome) -> None:
        if outcome.error:
            self._errors.append(outcome.error)
            log.info("Trial %d failed: %s", number, outcome.error)
        if outcome.error and not self._records:  # the input may be at fault, and be mended before the next try
            return
        scored = [] if outcome.error else outcome.epochs
        merit = scored[-1]["merit"] if scored else None
        best = next((epoch for epoch in scored if epoch["merit"] == merit), {})
        val = {name.removeprefix("val_"): value for name, value in best.items() if name.startswith("val_")}
        score = _score(val, merit)
        record = {
            "trial": number,
            "status": outcome.status,
            "val": val,
            "epochs": int(scored[-1]["epoch"]) if scored else 0,
            "seconds": round(sum(epoch["seconds"] for epoch in scored), 3),
            "settings": self._values[number],
            "merit": None if score is None else merit,
            "progress": outcome.progress,
            "at": time.monotonic() - self._started,
        }
        self._records.append(perform(self._staging.staged, f"trial-{number}", lambda: record).result)
        if score is not None:
            flags = as_flags(self._values[number]) or "the defaults"
            log.info(
                "Trial %d, %s at epoch %d: best validation score %.4f, with %s",
                number,
                outcome.status,
                record["epochs"],
                score,
                flags,
            )


def _score(val: dict[str, float], merit: float | None) -> float | None:
    """Returns the validation score that a merit stands for, or None if the labels leave the metric undefined."""
    for name, score in val.items():
        if merit == (-score if name in LOWER_IS_BETTER else score):
            return score
    return None


def _deciding(model: ModelManifest) -> dict[str, Any]:
    """Returns the flags that give `train` this model, by the names of its arguments."""
    given, tried = model.made_from.get("set of fixed flags", []), model.trials[0]["settings"]
    return {name: model.settings[name] for name in [*given, *tried] if model.settings[name] is not None}


def _write_findings(out: Folder, model: ModelManifest) -> None:
    import yaml

    out.write("settings.yaml", yaml.safe_dump(_deciding(model), default_flow_style=None).encode())
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["trial", f"val_{model.metric}", "status", "epochs", "seconds", "flags"])
    for each in model.trials:
        flags = as_flags(each["settings"])
        writer.writerow(
            [each["trial"], each["val"].get(model.metric), each["status"], each["epochs"], each["seconds"], flags]
        )
    out.write("trials.csv", text.getvalue().encode())


def _on_worker(*arguments: Any) -> None:
    from pipeline.training.train import try_settings

    try_settings(*arguments)
