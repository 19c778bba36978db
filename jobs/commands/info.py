"""What a folder holds."""

from dataclasses import dataclass, field

from jobs.job import Result, job
from jobs.settings import JobSettings
from partitioning.manifest import MANIFEST, read_manifest
from partitioning.settings import Location, about
from partitioning.storage import Folder

_TOO_LONG_TO_SHOW = ("shards", "files", "epochs")


@dataclass(frozen=True)
class InfoRequest(JobSettings):
    path: Location = field(metadata=about("A graph, a model, embeddings, or what `run` wrote."))


@job(InfoRequest)
def info(request: InfoRequest) -> Result:
    """Describe a graph, a model or embeddings, or all that `run` or `nightly` wrote.

    Examples:
      sagepipe info out/graph
      sagepipe info out --json
    """
    folder = Folder(request.path)
    if folder.exists("_latest.json") or folder.exists("_held"):
        from jobs.nightly.root import HELD, Root

        root = Root(folder)
        nights = root.nights()
        latest = _describe(root.place(nights[-1])) if nights else None
        forced = [date for date in nights if root.open(date).manifest["status"] == "forced"]
        return {
            "path": folder.url,
            "nights": nights,
            "forced": forced,
            "held": (folder / HELD).names(),
            "latest": latest,
        }
    inside = [name for name in ("graph", "model", "embeddings") if (folder / name).exists(MANIFEST)]
    if inside and not folder.exists(MANIFEST):
        return {"path": folder.url, **{name: _describe(folder / name) for name in inside}}
    return _describe(folder)


def _describe(folder: Folder) -> Result:
    manifest = read_manifest(folder)
    if "measured" in manifest:  # a night
        manifest["changes"] = manifest.pop("measured")["changes"]
    return {
        "path": folder.url,
        **{
            key: len(value) if key in _TOO_LONG_TO_SHOW and isinstance(value, list) else value
            for key, value in manifest.items()
        },
    }
