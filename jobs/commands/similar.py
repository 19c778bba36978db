"""`sagepipe similar`: the nodes whose embeddings are nearest to one node's."""

from jobs.common import JobSettings, Result, job
from partitioning.io import Folder, Location, setting


class SimilarRequest(JobSettings):
    id: str | int = setting("The node.", kw_only=False)
    embeddings: Location = setting("What `embed` wrote, or a root of `nightly`.", metavar="EMBEDDINGS")
    top: int = setting("How many to show.", default=10, low=1, high=100_000)


@job(SimilarRequest)
def similar(request: SimilarRequest) -> Result:
    """Show the nodes whose embeddings are nearest to that of ID, by cosine.

    Examples:
      sagepipe similar --embeddings out/embeddings 42
      sagepipe similar --embeddings nights --top 3 --json 42
    """
    from partitioning.formats.nights import open_embeddings
    from pipeline.analysis.similar import nearest

    embeddings = open_embeddings(Folder(request.embeddings))
    return {"path": embeddings.folder.url, **nearest(embeddings, str(request.id), request.top)}
