"""`sagepipe info`: describes and verifies what a folder holds."""

from jobs.common import JobSettings, Result, job
from partitioning.formats.manifest import Manifest, is_finished, read_stored_manifest
from partitioning.io import DamagedError, Folder, Location, log, setting

_TOO_LONG_TO_SHOW = ("shards", "files", "epochs", "contents")
_OF_TYPES = ("node_types", "relations", "encodings", "by_type", "edges_by_relation")  # without types, they only repeat


class InfoRequest(JobSettings):
    path: Location = setting("A graph, a model, embeddings, or what `run` wrote.", kw_only=False)
    verify: bool = setting(
        "Read every file, and compare it with its digest. Without, sizes are compared.", default=False
    )


@job(InfoRequest)
def info(request: InfoRequest) -> Result:
    """Describe a graph, a model or embeddings, or all that `run` or `nightly` wrote.

    Examples:
      sagepipe info out/graph
      sagepipe info out --json
      sagepipe info nights --verify
    """
    folder = Folder(request.path)
    if folder.exists("_latest.json") or folder.exists("_held"):
        from partitioning.formats.nights import HELD, Root

        root = Root(folder)
        nights = root.dates()
        if (pointed := root.latest_date()) and root.folder_of(pointed).files():
            root.open(pointed)
        for name in folder.names():
            if name.startswith("date=") and not is_finished(folder / name) and (folder / name).files():
                log.warning("%s has no manifest, so it is no published night.", folder / name)
        for date in nights[:-1] if request.verify else ():
            _describe(root.folder_of(date), verify=True)
        latest = _describe(root.folder_of(nights[-1]), request.verify) if nights else None
        forced = [date for date in nights if root.open(date).manifest.status == "forced"]
        return {
            "path": folder.url,
            "nights": nights,
            "forced": forced,
            "held": (folder / HELD).names(),
            "latest": latest,
        }
    stages = {name: folder / name for name in ("graph", "model", "embeddings")}
    if is_finished(folder) or not any(map(is_finished, stages.values())):
        return _describe(folder, request.verify)
    found = {
        name: _describe(stage, request.verify)
        for name, stage in stages.items()
        if is_finished(stage) or (request.verify and stage.files())
    }
    for stage, source in (("model", "graph"), ("embeddings", "graph"), ("embeddings", "model")):
        if stage in found and source in found and found[stage].get(source) != found[source].get("fingerprint"):
            log.warning("%s was made from another %s than %s.", stages[stage], source, stages[source])
    return {"path": folder.url, **found}


def _describe(folder: Folder, verify: bool) -> Result:
    manifest = read_stored_manifest(folder)  # it is shown as it is, in whichever format version
    for problem in Manifest.read(folder).inventory(folder).check(digests=verify):
        if verify:
            raise DamagedError(problem)
        log.warning("%s", problem)
    if "measured" in manifest:  # a night
        manifest["changes"] = manifest.pop("measured")["changes"]
    if "id_files" in manifest:
        manifest["id_files"] = {name: len(files) for name, files in manifest["id_files"].items()}
    if not manifest.get("typed", manifest.get("types")):
        manifest = {key: value for key, value in manifest.items() if key not in _OF_TYPES}
    return {
        "path": folder.url,
        **{
            key: len(value) if key in _TOO_LONG_TO_SHOW and isinstance(value, list | dict) else value
            for key, value in manifest.items()
        },
        "verified": verify,
    }
