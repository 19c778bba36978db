"""`sagepipe evaluate`: scores embeddings beside the paper's baselines."""

from jobs.common import JobSettings, Result, job
from partitioning.io import Folder, InputError, Location, TargetSettings, setting
from pipeline.config.settings import CacheSettings, TrainSettings


class EvaluateRequest(JobSettings, CacheSettings, TargetSettings):
    graph: Location = setting(
        "The graph folder, which supplies the labels, the split and the raw features.", metavar="GRAPH"
    )
    embeddings: Location = setting("The embeddings folder that `embed` wrote.", metavar="EMBEDDINGS")
    deepwalk: bool = setting(
        "Also score DeepWalk embeddings, alone and with the features. Needs the package gensim.", default=False
    )
    max_nodes: int = setting("Use a sample of at most this many nodes from each split.", default=200_000, low=100)
    seed: int = setting("Random seed for the random baseline and for DeepWalk.", default=0, low=0, high=2**63 - 1)


@job(EvaluateRequest)
def evaluate(request: EvaluateRequest) -> Result:
    """Score embeddings with a linear model, and compare them with raw features and random guesses.

    Examples:
      sagepipe evaluate --graph out/graph --embeddings out/embeddings
      sagepipe evaluate --graph out/graph --embeddings out/embeddings --deepwalk --json
    """
    from partitioning.formats.graph import Graph
    from partitioning.formats.nights import open_embeddings
    from pipeline.config.refusals import LabelColumn, choose_head

    graph = Graph.open(Folder(request.graph))
    embeddings = open_embeddings(Folder(request.embeddings))
    node_set = graph.labelled(request.target_type)
    if not node_set or not node_set.label_type:
        raise InputError(
            f"{graph.folder} has no labels to score against. Partition it with --label-column. The scores of link "
            "prediction come from `train`, and `sagepipe info` shows a model's again."
        )
    embeddings = embeddings.of_type(node_set.type if embeddings.manifest.types else None, "--embeddings")
    task = request.task
    if task is None and embeddings.manifest.regression:
        task = "regression"
    labels = LabelColumn(node_set.label_type, graph.manifest.node_types[node_set.type].inputs)
    head = choose_head(TrainSettings(task=task), labels)
    from pipeline.reports import evaluate as evaluation
    from pipeline.stores import Cache

    scores = evaluation.evaluate(
        graph, node_set, embeddings, request.max_nodes, request.deepwalk, request.seed, Cache(request), head
    )
    return {"path": embeddings.folder.url, "scores": scores}
