"""A graph and a model to embeddings."""

import functools
from dataclasses import dataclass, field
from typing import Any

from jobs.cluster.launcher import Launcher
from jobs.job import Result, job
from jobs.output import produce, shared
from jobs.settings import LaunchSettings, OutputSettings
from partitioning.errors import InputError
from partitioning.manifest import read_manifest
from partitioning.settings import Location, about
from partitioning.storage import Folder
from pipeline.settings import WorkerSettings


@dataclass(frozen=True, kw_only=True)
class Embedding(LaunchSettings, OutputSettings, WorkerSettings):
    predictions: bool = field(default=False, metadata=about("Add each node's predicted label and probabilities."))


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(Embedding):
    graph: Location = field(metadata=about("What `partition` wrote. The model need not have seen it.", metavar="GRAPH"))
    model: Location = field(metadata=about("What `train` wrote.", metavar="MODEL"))
    out: Location = field(metadata=about("The embeddings' folder.", metavar="EMBEDDINGS"))


@job(EmbedRequest)
def embed(request: EmbedRequest) -> Result:
    """Write every node's embedding to Parquet, computed over all its neighbours.

    Examples:
      sagepipe embed --graph graph --model model --out embeddings
      sagepipe embed --graph tomorrow --model model --out scored --predictions --workers 2
    """
    with Launcher(request) as launcher:
        return make_embeddings(Folder(request.graph), Folder(request.model), Folder(request.out), request, launcher)


def make_embeddings(
    graph_folder: Folder, model_folder: Folder, out: Folder, request: Embedding, launcher: Launcher
) -> Result:
    from partitioning.graph import Graph
    from pipeline.model.fit import check_fit

    graph, model = Graph.open(graph_folder.url), read_manifest(model_folder, "model")
    check_fit(graph, model_folder, model)
    if request.predictions and not model["classes"]:
        raise InputError(
            f"--predictions needs a model that learnt from labels, and {model_folder} did not. Leave it out."
        )
    sources = {"graph": graph.fingerprint, "model": model["fingerprint"]}

    def make() -> dict[str, Any]:
        arguments = graph, model_folder, model, out, request.predictions, request.on_workers()
        work = functools.partial(_on_worker, *arguments)
        content: dict[str, Any] = launcher.gang(work, request.device, shared(out, graph.folder, model_folder))
        classes = {
            key: model[key] if request.predictions else None for key in ("classes", "multilabel", "positive_class")
        }
        return content | sources | classes

    manifest = produce(out, "embeddings", sources | {"--predictions": request.predictions}, request, make)
    return {"path": out.url, "nodes": manifest["nodes"], "dim": manifest["dim"]}


def _on_worker(*arguments: Any) -> dict[str, Any]:
    from pipeline.inference.embed import embed

    return embed(*arguments)
