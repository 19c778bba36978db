"""`sagepipe evaluate`: scores embeddings beside the paper's baselines."""

from jobs.common import JobSettings, Result, job
from partitioning.io import Folder, Location, setting
from pipeline.settings import CacheSettings


class EvaluateRequest(JobSettings, CacheSettings):
    graph: Location = setting("Has the labels, the split and the raw features.", metavar="GRAPH")
    embeddings: Location = setting("What `embed` wrote.", metavar="EMBEDDINGS")
    deepwalk: bool = setting("Add DeepWalk, alone and with the features. Needs gensim.", default=False)
    max_nodes: int = setting("Sample each split down to this many nodes.", default=200_000, low=100)
    seed: int = setting("Seeds the random baseline and the walks.", default=0, low=0, high=2**63 - 1)


@job(EvaluateRequest)
def evaluate(request: EvaluateRequest) -> Result:
    """Score embeddings by logistic regression, beside raw features and random guesses.

    Examples:
      sagepipe evaluate --graph out/graph --embeddings out/embeddings
      sagepipe evaluate --graph out/graph --embeddings out/embeddings --deepwalk --json
    """
    from partitioning.formats.graph import Graph
    from partitioning.formats.nights import open_embeddings

    graph, embeddings = Graph.open(Folder(request.graph)), open_embeddings(Folder(request.embeddings))
    from pipeline.analysis import evaluate as evaluation
    from pipeline.stores import Cache

    scores = evaluation.evaluate(graph, embeddings, request.max_nodes, request.deepwalk, request.seed, Cache(request))
    return {"path": embeddings.folder.url, "scores": scores}
