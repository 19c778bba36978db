"""`sagepipe info`: describes and verifies what a folder holds."""

from typing import Any

from jobs.common import JobSettings, Result, job
from partitioning.formats.layout import HELD, LATEST, NIGHT_PREFIX
from partitioning.formats.manifest import Manifest, ModelManifest, is_finished, read_stored_manifest
from partitioning.io import DamagedError, Folder, Location, log, redacted, setting
from partitioning.io.errors import InputError
from pipeline.config.settings import TrainSettings

_STAGES = ("targets", "graph", "model", "embeddings")  # the folders that `run` writes
_TOO_LONG_TO_SHOW = ("shards", "files", "epochs", "contents", "trials")
_WITH_URLS = ("inputs", "lacking", "snapshots", "source", "made_from")
_OF_TYPES = ("node_types", "relations", "encodings", "by_type", "edges_by_relation")  # without types, they only repeat


class InfoRequest(JobSettings):
    path: Location | tuple[Location, ...] | list[Any] = setting(
        "A graph, a model, embeddings, or what `run` wrote; or several models, to compare.",
        kw_only=False,
        metavar="PATH",
    )
    verify: bool = setting(
        "Read every file and check its checksum. Without this, only the file sizes are checked.", default=False
    )


@job(InfoRequest)
def info(request: InfoRequest) -> Result:
    """Describe a graph, a model, embeddings, or the output folder of `run` or `nightly`.

    Examples:
      sagepipe info out/graph
      sagepipe info out --json
      sagepipe info nights --verify
      sagepipe info model other-model
    """
    folders = [Folder(path) for path in request.path] if isinstance(request.path, tuple) else []
    if len(folders) != 1:
        return _compare(folders, request.verify)
    (folder,) = folders
    if folder.exists(LATEST) or folder.exists(HELD):
        return _describe_root(folder, request.verify)
    if not is_finished(folder) and any(is_finished(folder / name) for name in _STAGES):
        return _describe_run(folder, request.verify)
    return _describe(folder, request.verify)


def _describe_root(folder: Folder, verify: bool) -> Result:
    """Lists the nights of a root, and describes the latest."""
    from partitioning.formats.nights import Root

    root = Root(folder)
    nights = root.dates()
    pointed_at = root.latest_date()
    if pointed_at and root.folder_of(pointed_at).files():
        root.open(pointed_at)  # this refuses a night that has lost its manifest
    for name in folder.names():
        if name.startswith(NIGHT_PREFIX) and not is_finished(folder / name) and (folder / name).files():
            log.warning("%s has no manifest, so it does not count as a published night.", folder / name)
    if verify:
        for date in nights[:-1]:
            _describe(root.folder_of(date), verify=True)
    latest = _describe(root.folder_of(nights[-1]), verify) if nights else None
    forced = [date for date in nights if root.open(date).manifest.status == "forced"]
    return {"path": folder.url, "nights": nights, "forced": forced, "held": root.held_dates(), "latest": latest}


def _describe_run(folder: Folder, verify: bool) -> Result:
    """Describes each stage that `run` has written, and warns if they do not belong together."""
    stages = {name: folder / name for name in _STAGES}
    found = {
        name: _describe(stage, verify)
        for name, stage in stages.items()
        if is_finished(stage) or (verify and stage.files())
    }
    for stage, source in (("model", "graph"), ("embeddings", "graph"), ("embeddings", "model")):
        if stage in found and source in found and found[stage].get(source) != found[source].get("fingerprint"):
            log.warning("%s was made from another %s than %s.", stages[stage], source, stages[source])
    return {"path": folder.url, **found}


def _compare(folders: list[Folder], verify: bool) -> Result:
    """Returns each model's scores, and those of its settings in which the models differ."""
    if not folders:
        raise InputError("PATH is required.")
    folders = [_model_in(folder) for folder in folders]
    models = [ModelManifest.read(folder) for folder in folders]
    for folder in folders:
        _describe(folder, verify)
    if len({(model.graph, model.made_from.get("targets table")) for model in models}) > 1:
        log.warning("The models were trained on different graphs or targets, so their scores may not be comparable.")
    settings = [TrainSettings(**model.settings).values(TrainSettings) for model in models]
    for own, model in zip(settings, models, strict=True):  # where the flag was left to the run
        own |= {name: vars(model)[name] or own[name] for name in ("learning_rate", "objective", "metric")}
    differing = [name for name, value in settings[0].items() if any(other[name] != value for other in settings)]
    rows = []
    for folder, model, own in zip(folders, models, settings, strict=True):
        row = {"path": redacted(folder.url), **model.as_json("metric", "val", "test", "best_epoch")}
        row["train_seconds"] = round(sum(model.stage_seconds.values()), 1)
        row["settings"] = {name: own[name] for name in differing}
        rows.append(row)
    return {"models": rows}


def _model_in(folder: Folder) -> Folder:
    """Returns the model's folder, which in the output of `run` is one level down."""
    if not is_finished(folder) and is_finished(folder / "model"):
        return folder / "model"
    return folder


def _describe(folder: Folder, verify: bool) -> Result:
    manifest = read_stored_manifest(folder)  # it is shown as it is, in whichever format version
    for problem in Manifest.read(folder).inventory(folder).check(digests=verify):
        if verify:
            raise DamagedError(problem)
        log.warning("%s", problem)
    if "measured" in manifest:  # a night
        manifest["changes"] = manifest.pop("measured")["changes"]
    for key in ("curves", "references", "layer_outputs"):  # long lists of numbers
        manifest.pop(key, None)
    for part in (manifest, *manifest.get("node_types", {}).values(), *manifest.get("relations", {}).values()):
        part |= {key: _without_secrets(part[key]) for key in _WITH_URLS if key in part}  # earlier releases stored them
    manifest = _without_vocabularies(manifest)
    recipes = _recipes(manifest)
    if recipes:
        manifest["recipe"] = next(iter(recipes))
        manifest["recipes"] = recipes
    if "id_files" in manifest:
        manifest["id_files"] = {name: len(files) for name, files in manifest["id_files"].items()}
    if not manifest.get("typed", manifest.get("types")):
        manifest = {key: value for key, value in manifest.items() if key not in _OF_TYPES}
    for key in _TOO_LONG_TO_SHOW:
        if isinstance(manifest.get(key), list | dict):
            manifest[key] = len(manifest[key])
    return {"path": redacted(folder.url), **manifest, "verified": verify}


def _recipes(manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns how each recipe of --preset strong went, the winner first. Other manifests have none."""
    recipes = {}
    for trial in manifest.get("trials", []):
        if "recipe" in trial:
            metric = manifest["metric"]
            recipes[trial["recipe"]] = {"status": trial["status"], f"val_{metric}": trial["val"].get(metric)}
    return recipes


def _without_vocabularies(value: Any) -> Any:
    """Replaces each vocabulary of a text column, which may fill hundreds of pages, with its number of words."""
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("words"), list) and "idf" in value:
        return {"words": len(value["words"])}
    return {key: _without_vocabularies(item) for key, item in value.items()}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {redacted(key): _without_secrets(item) for key, item in value.items()}
    return redacted(value) if isinstance(value, str) else value
