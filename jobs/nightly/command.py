"""`sagepipe nightly`: from tonight's tables and a model to a published night."""

from jobs.common import Result, job
from jobs.nightly.settings import NightlyRequest

_SHOWN = ("date", "nodes", "dim", "status", "backfill", "follows", "model", "space", "alignment", "checks")


@job(NightlyRequest)
def nightly(request: NightlyRequest) -> Result:
    """Embed tonight's tables, check the result, and publish it with a change feed.

    Examples:
      sagepipe nightly --nodes lake/nodes --edges lake/edges --model out/model --root nights --keep 14
      sagepipe nightly --nodes old/nodes --edges old/edges --model out/model --root nights --date 2026-01-31
      sagepipe nightly --schema schema.yaml --model out/model --root nights --recommend 20
    """
    from jobs.nightly.night import run_night

    folder, manifest = run_night(request)
    shown = manifest.as_json(*_SHOWN, *(name for name in ("types", "recommendations") if getattr(manifest, name)))
    return {"path": folder.url, **shown, "changes": manifest.measured.changes}
