"""A graph and a model to embeddings."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher, run_here
from jobs.job import Result, job
from jobs.output import produce, shared
from jobs.settings import LaunchSettings, OutputSettings
from jobs.work import Work
from partitioning.errors import InputError
from partitioning.manifest import fingerprint, read_manifest
from partitioning.settings import Location, about
from partitioning.storage import Folder
from pipeline.settings import LayerSettings, WorkerSettings

if TYPE_CHECKING:
    from pipeline.inference.order import Order


@dataclass(frozen=True, kw_only=True)
class Embedding(LaunchSettings, OutputSettings, WorkerSettings, LayerSettings):
    predictions: bool = field(default=False, metadata=about("Add each node's predicted label and probabilities."))

    def check_model(self, folder: Folder, model: dict[str, Any]) -> None:
        from pipeline.model.fit import check_layer_named

        check_layer_named(self.layer, folder, model)
        if self.predictions and not model["classes"]:
            raise InputError(
                f"--predictions needs a model that learnt from labels, and {folder} did not. Leave it out."
            )


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(Embedding):
    graph: Location = field(metadata=about("What `partition` wrote. The model need not have seen it.", metavar="GRAPH"))
    model: Location = field(metadata=about("What `train` wrote.", metavar="MODEL"))
    out: Location = field(metadata=about("The embeddings' folder.", metavar="EMBEDDINGS"))
    only: Location | tuple[str | int, ...] | list[Any] | None = field(
        default=None,
        metadata=about("Just these nodes: a,b,c, or a table of ids, or a .txt of one a line.", metavar="IDS"),
    )
    align_to: Location | None = field(
        default=None, metadata=about("Rotate them into the space of this root of `nightly`.", metavar="ROOT")
    )


@job(EmbedRequest)
def embed(request: EmbedRequest) -> Result:
    """Write every node's embedding to Parquet, computed over all its neighbours.

    Examples:
      sagepipe embed --graph graph --model model --out embeddings
      sagepipe embed --graph tomorrow --model model --out scored --predictions --workers 2
      sagepipe embed --graph graph --model model --out two --only 17,42 --align-to nights
    """
    from jobs.nightly.root import Root
    from partitioning.ids import find_nodes, named_ids

    order = order_for(Folder(request.graph), Folder(request.model), Folder(request.out), request)
    if isinstance(request.only, tuple):
        ids = named_ids(list(map(str, request.only)), order.model["tables"]["id_column"])
        order = dataclasses.replace(order, only=find_nodes(order.graph, ids))
    if request.align_to is not None:
        night = Root(Folder(request.align_to)).aligned(order.model["fingerprint"])
        if not night:
            raise InputError(
                f"No current night of {request.align_to} was made by {order.model_folder}, so there is no rotation for "
                "it. Run `sagepipe nightly` with that model first."
            )
        order = dataclasses.replace(order, rotation=night.rotation(), space=night.manifest["space"])
    with Launcher(request) as launcher:
        return make_embeddings(order, request, launcher)


def order_for(graph_folder: Folder, model_folder: Folder, out: Folder, request: Embedding) -> "Order":
    from partitioning.graph import Graph
    from pipeline.inference.order import Order
    from pipeline.model.fit import check_fit

    graph, model = Graph.open(graph_folder.url), read_manifest(model_folder, "model")
    check_fit(graph, model_folder, model)
    request.check_model(model_folder, model)
    return Order(graph, model_folder, model, out, request.predictions)


def make_embeddings(order: "Order", request: Embedding, launcher: Launcher) -> Result:
    made_from = {
        "graph": order.graph.fingerprint,
        "model": order.model["fingerprint"],
        "--predictions": order.predictions,
    }
    for name, array in {"set of --only ids": order.only, "rotation": order.rotation}.items():
        made_from[name] = None if array is None else fingerprint(array.tolist())

    def make(work: Work) -> dict[str, Any]:
        urls = shared(work, order.graph.folder, order.model_folder)
        return fill(dataclasses.replace(order, out=work.staged), request, launcher, urls)

    manifest = produce(order.out, "embeddings", made_from, request, make)
    return {"path": order.out.url, "nodes": manifest["nodes"], "dim": manifest["dim"]}


def fill(order: "Order", request: Embedding, launcher: Launcher, urls: list[str]) -> dict[str, Any]:
    """Writes all but the manifest, and returns the content of that. A few nodes are not worth starting workers for."""
    from partitioning.embeddings import write_rotation

    function = functools.partial(_on_worker, order, request.on_workers())
    if order.only is None:
        parts = launcher.gang(function, request.device, urls, "embed")
    else:
        parts = run_here(function, request.threads)
    with order.out.recording() as files:
        if order.rotation is not None:
            write_rotation(order.out, order.rotation)
    return order.describe() | {"contents": parts | files}


def _on_worker(order: "Order", settings: WorkerSettings) -> Any:
    from pipeline.inference.embed import embed

    return embed(order, settings)
