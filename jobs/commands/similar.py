"""`sagepipe similar`: the nodes whose embeddings are nearest to one node's, or to each node's."""

from jobs.cluster.launcher import Launcher
from jobs.commands.recommend import MAX_K, SearchSettings, make_recommendations
from jobs.common import Result, job
from partitioning.io import Folder, InputError, Location, setting


class SimilarRequest(SearchSettings):
    id: str | int | None = setting("The node.", default=None, kw_only=False)
    embeddings: Location = setting(
        "The embeddings folder that `embed` wrote, or the --root folder of `nightly`.", metavar="EMBEDDINGS"
    )
    top: int = setting("How many similar nodes to list.", default=10, low=1, high=100_000)
    type: str | None = setting(
        "In a graph with node types, the type of ID. Only nodes of that type are listed.", default=None, metavar="NAME"
    )
    all: bool = setting(
        "In place of ID: find the most similar nodes for every node, and write them to --out.", default=False
    )
    out: Location | None = setting(
        "With --all, the output folder, for Parquet files with the columns src, dst, rank and score.",
        default=None,
        metavar="DIR",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.all == (self.id is not None) or self.all != (self.out is not None):
            raise InputError("ID is required, or else both --all and --out.")
        if self.approximate and not self.all:
            raise InputError("--approximate needs --all. For one node, building an index would take longer.")
        if self.all and self.top > MAX_K:
            raise InputError(f"With --all, --top must be at most {MAX_K:,}.")


@job(SimilarRequest)
def similar(request: SimilarRequest) -> Result:
    """Show the nodes whose embeddings are most similar to that of the node ID, by cosine similarity.

    Examples:
      sagepipe similar --embeddings out/embeddings 42
      sagepipe similar --embeddings nights --type item --top 3 --json 42
      sagepipe similar --embeddings out/embeddings --all --out alike
    """
    from partitioning.formats.nights import open_embeddings
    from pipeline.search.similar import nearest
    from pipeline.search.spec import SearchSpec

    embeddings = open_embeddings(Folder(request.embeddings)).of_type(request.type)
    if request.out is None:
        return {"path": embeddings.folder.url, **nearest(embeddings, str(request.id), request.top)}
    spec = SearchSpec(
        sources=embeddings,
        candidates=embeddings,
        k=request.top,
        out=Folder(request.out),
        approximate=request.approximate,
    )
    with Launcher(request) as launcher:
        return make_recommendations(spec, request, launcher)
