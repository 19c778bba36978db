"""The nodes nearest to one."""

from dataclasses import KW_ONLY, dataclass, field

from jobs.job import Result, job
from jobs.settings import JobSettings
from partitioning.settings import Location, about
from partitioning.storage import Folder


@dataclass(frozen=True)
class SimilarRequest(JobSettings):
    id: str | int = field(metadata=about("The node."))
    _: KW_ONLY
    embeddings: Location = field(metadata=about("What `embed` wrote, or a root of `nightly`.", metavar="EMBEDDINGS"))
    top: int = field(default=10, metadata=about("How many to show.", low=1, high=100_000))


@job(SimilarRequest)
def similar(request: SimilarRequest) -> Result:
    """Show the nodes whose embeddings are nearest to that of ID, by cosine.

    Examples:
      sagepipe similar --embeddings out/embeddings 42
      sagepipe similar --embeddings nights --top 3 --json 42
    """
    from jobs.nightly.root import open_embeddings
    from pipeline.evaluation.similar import nearest

    embeddings = open_embeddings(Folder(request.embeddings))
    return {"path": embeddings.folder.url, **nearest(embeddings, str(request.id), request.top)}
