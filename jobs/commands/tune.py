"""`sagepipe tune`: tries many settings, and keeps the model of those that do best on validation."""

import csv
import functools
import io
import itertools
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.commands.preflight import check_layer_and_sampler
from jobs.commands.search import Search, deciding_settings, search_result
from jobs.commands.train import Training, TrainInputs, model_result
from jobs.common import Result, job
from jobs.common.flags import as_flags
from jobs.output.produce import produce
from jobs.output.staging import StagingArea
from partitioning.formats.layout import TRIALS, TUNED_SETTINGS
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, SagepipeError, log, setting
from pipeline.config.settings import ThresholdSettings, TrainSettings

_DEFAULT_TRIALS = 20
_MOST_TRIALS = 10_000
_NO_SCORE = "No trial reached a validation score. Check that the validation labels are not all alike."


class TuneRequest(TrainInputs):
    trials: int | None = setting(
        "How many combinations of settings to try. [default: 20, or no limit with --minutes]",
        default=None,
        low=1,
        high=_MOST_TRIALS,
    )
    minutes: float | None = setting(
        "End the search after this many minutes. The best trial is then trained to completion.",
        default=None,
        low=0.01,
        high=10**6,
    )


@job(TuneRequest)
def tune(request: TuneRequest) -> Result:
    """Search for the hyperparameters with the best validation score, and write that model. Flags you give stay fixed.

    Examples:
      sagepipe tune --graph graph --out model --trials 20
      sagepipe tune --graph graph --out model --minutes 30 --workers 8 --dim 128
    """
    from pipeline.config.search_space import candidates

    out = Folder(request.out)
    training = Training.open(Folder(request.graph), out, request)
    made_from = training.plan.made_from | request.changed(ThresholdSettings)
    count = request.trials
    if not count and not request.minutes:
        count = _DEFAULT_TRIALS
    made_from |= {"--trials": count, "--minutes": request.minutes}
    made_from["set of fixed flags"] = sorted(request.given & request.values(TrainSettings).keys())

    def make(staging: StagingArea) -> ModelManifest:
        check_layer_and_sampler(training.plan, launcher)
        planned = list(itertools.islice(candidates(training.plan), count or _MOST_TRIALS))
        new_pool = functools.partial(launcher.trial_pool, request.device, training.urls(staging))
        search = Search(training.plan, training.spec(out, staging), planned)
        trials = search.run(new_pool, request.minutes)
        if not trials[0]["val"]:
            raise SagepipeError(_NO_SCORE)
        log.info("Trial %d is the best. Training continues from its checkpoint.", trials[0]["trial"])
        model = training.finish(search.spec_with(trials[0]["settings"]), trials, out, launcher, staging)
        _write_findings(staging.staged, model, deciding_settings(model, request))
        return model

    with Launcher(request) as launcher:
        training.log_plan(in_this_process=False)
        model = produce(out, ModelManifest, made_from, request, make)
    return model_result(out, model) | search_result(model, request)


def _write_findings(out: Folder, model: ModelManifest, settings: dict[str, Any]) -> None:
    import yaml

    out.write(TUNED_SETTINGS, yaml.safe_dump(settings, default_flow_style=None).encode())
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["trial", f"val_{model.metric}", "status", "epochs", "seconds", "flags"])
    for trial in model.trials:
        score = trial["val"].get(model.metric)
        flags = as_flags(trial["settings"])
        writer.writerow([trial["trial"], score, trial["status"], trial["epochs"], trial["seconds"], flags])
    out.write(TRIALS, text.getvalue().encode())
