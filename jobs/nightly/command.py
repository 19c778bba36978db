"""`sagepipe nightly`: from tonight's tables and a model to a published night."""

from jobs.cluster.launcher import Launcher
from jobs.commands.dry_run import log_warnings
from jobs.common import Result, job
from jobs.nightly.settings import NightlyRequest

_SHOWN = ("date", "nodes", "dim", "status", "backfill", "follows", "model", "space", "alignment", "checks")


@job(NightlyRequest)
def nightly(request: NightlyRequest) -> Result:
    """Embed tonight's tables, check the result, and publish it with a list of what changed (the change feed).

    Examples:
      sagepipe nightly --nodes lake/nodes --edges lake/edges --model out/model --root nights --keep 14
      sagepipe nightly --nodes old/nodes --edges old/edges --model out/model --root nights --date 2026-01-31
      sagepipe nightly --schema schema.yaml --model out/model --root nights --recommend 20
    """
    from jobs.nightly.dry_run import describe_night
    from jobs.nightly.night import run_night
    from jobs.nightly.plan import plan_night
    from pipeline.config.embed_plan import embedding_warnings

    plan = plan_night(request)
    with Launcher(request) as launcher:
        launcher.check_device(request.device)
        if request.dry_run:
            return describe_night(plan, launcher)
        log_warnings(embedding_warnings(request, plan.model, launcher.runs_here(request.device)))
    folder, manifest = run_night(plan)
    optional = [name for name in ("types", "recommendations", "retrain") if getattr(manifest, name)]
    result = {"path": folder.url, **manifest.as_json(*_SHOWN, *optional), "changes": manifest.measured.changes}
    if manifest.new_grades():
        result["grades"] = manifest.new_grades()
    if manifest.measured.predicted_pairs is not None:
        result["predicted_edges"] = manifest.measured.predicted_pairs
    return result
