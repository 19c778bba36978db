"""A public graph as two tables."""

from dataclasses import dataclass, field
from typing import Literal

from jobs.job import Result, job
from jobs.output import produce
from jobs.settings import JobSettings, OutputSettings
from partitioning.settings import Location, about
from partitioning.storage import Folder, absolute
from pipeline.settings import CacheSettings

Name = Literal["reddit", "ppi", "ogbn-arxiv", "ogbn-products", "cora"]


@dataclass(frozen=True)
class DatasetRequest(JobSettings, OutputSettings, CacheSettings):
    name: Name = field(metadata=about("The data set."))
    out: Location = field(kw_only=True, metadata=about("Gets the folders nodes and edges.", metavar="DIR"))
    from_: Location | None = field(
        default=None,
        kw_only=True,
        metadata=about("A copy of its archive, or the folder it unpacks to. [default: download it]", metavar="PATH"),
    )


@job(DatasetRequest)
def dataset(request: DatasetRequest) -> Result:
    """Write a public graph as Parquet tables. NAME is reddit, ppi, ogbn-arxiv, ogbn-products or cora.

    Examples:
      sagepipe dataset reddit --out reddit
      sagepipe dataset ogbn-arxiv --out arxiv --from downloads/arxiv.zip
    """
    from partitioning.datasets.convert import convert

    out, source = Folder(request.out), None if request.from_ is None else absolute(str(request.from_))
    made_from = {"data set": request.name, "--from": source}
    manifest = produce(
        out, "tables", made_from, request, lambda work: convert(request.name, source, request.cache_folder, work.staged)
    )
    return {"path": out.url, **{key: manifest[key] for key in ("name", "nodes", "edges")}}
