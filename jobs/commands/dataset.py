"""`sagepipe dataset`: converts a public graph to a node table and an edge table."""

from typing import Literal

from jobs.common import JobSettings, OutputSettings, Result, job
from jobs.output.produce import produce
from partitioning.formats.manifest import TablesManifest
from partitioning.io import Folder, Location, filesystem, fingerprint, is_local, redacted, setting
from partitioning.io.storage import absolute
from partitioning.io.versions import identity_of, version_of
from pipeline.config.settings import CacheSettings

Name = Literal["reddit", "ppi", "ogbn-arxiv", "ogbn-products", "cora"]


class DatasetRequest(JobSettings, OutputSettings, CacheSettings):
    name: Name = setting("The data set.", kw_only=False)
    out: Location = setting("The output folder. The tables go to its subfolders nodes and edges.", metavar="DIR")
    from_: Location | None = setting(
        "Read the data set from this copy of its archive, or from the unpacked folder. [default: download it]",
        default=None,
        metavar="PATH",
    )


@job(DatasetRequest)
def dataset(request: DatasetRequest) -> Result:
    """Write a public graph as Parquet tables. NAME is reddit, ppi, ogbn-arxiv, ogbn-products or cora.

    Examples:
      sagepipe dataset reddit --out reddit
      sagepipe dataset ogbn-arxiv --out arxiv --from downloads/arxiv.zip
    """
    from partitioning.datasets.convert import convert

    out = Folder(request.out)
    source = None if request.from_ is None else absolute(str(request.from_))
    made_from = {"data set": request.name, "--from": redacted(source) if source else None}
    if source and is_local(source):
        made_from["copy of the data set"] = _version(source, out)
    manifest = produce(
        out,
        TablesManifest,
        made_from,
        request,
        lambda staging: convert(request.name, source, request.cache_folder, staging.staged),
    )
    return {"path": out.url, **manifest.as_json("name", "nodes", "edges")}


def _version(source: str, out: Folder) -> str:
    """Returns a fingerprint that changes with a local archive, or with any file of the folder that it unpacks to."""
    fs, path = filesystem(source)
    urls = [url for url in sorted(fs.find(path)) if fs.isfile(url) and not url.startswith(f"{out}/")]
    return fingerprint([identity_of(url, version_of(fs.info(url))) for url in urls])
