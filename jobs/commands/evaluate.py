"""Embeddings against the paper's baselines."""

from dataclasses import dataclass, field

from jobs.job import Result, job
from jobs.settings import JobSettings
from partitioning.settings import Location, about
from partitioning.storage import Folder
from pipeline.settings import CacheSettings


@dataclass(frozen=True, kw_only=True)
class EvaluateRequest(JobSettings, CacheSettings):
    graph: Location = field(metadata=about("Has the labels, the split and the raw features.", metavar="GRAPH"))
    embeddings: Location = field(metadata=about("What `embed` wrote.", metavar="EMBEDDINGS"))
    deepwalk: bool = field(default=False, metadata=about("Add DeepWalk, alone and with the features. Needs gensim."))
    max_nodes: int = field(default=200_000, metadata=about("Sample each split down to this many nodes.", low=100))
    seed: int = field(default=0, metadata=about("Seeds the random baseline and the walks.", low=0, high=2**63 - 1))


@job(EvaluateRequest)
def evaluate(request: EvaluateRequest) -> Result:
    """Score embeddings by logistic regression, beside raw features and random guesses.

    Examples:
      sagepipe evaluate --graph out/graph --embeddings out/embeddings
      sagepipe evaluate --graph out/graph --embeddings out/embeddings --deepwalk --json
    """
    from jobs.nightly.root import open_embeddings
    from partitioning.graph import Graph

    graph, embeddings = Graph.open(str(request.graph)), open_embeddings(Folder(request.embeddings))
    from pipeline.evaluation import evaluate as evaluation
    from pipeline.stores.cache import Cache

    scores = evaluation.evaluate(graph, embeddings, request.max_nodes, request.deepwalk, request.seed, Cache(request))
    return {"path": embeddings.folder.url, "scores": scores}
