"""`sagepipe embed`: from a graph and a model to embeddings."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher, run_here
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest
from partitioning.io import Folder, InputError, Location, fingerprint, setting
from pipeline.settings import LayerSettings, PrecisionSettings, WorkerSettings

if TYPE_CHECKING:
    from pipeline.inference.spec import EmbedSpec


class EmbedSettings(LaunchSettings, OutputSettings, WorkerSettings, PrecisionSettings, LayerSettings):
    """The settings of embedding, which `run` and `nightly` have too."""

    predictions: bool = setting("Add each node's predicted label and probabilities.", default=False)

    def precision_for(self, model: ModelManifest) -> str:
        """Returns float32 if either the flag or the model's training asks for it."""
        return self.precision if self.precision != "auto" else model.settings["precision"]

    def precision_change(self, model: ModelManifest) -> dict[str, str]:
        """Returns the flag as an entry of `made_from`, if it makes a difference."""
        return {} if self.precision_for(model) == model.settings["precision"] else {"--precision": self.precision}

    def check_model(self, folder: Folder, model: ModelManifest) -> None:
        """Refuses a model that these settings do not fit."""
        from pipeline.inference.spec import check_layer_named

        check_layer_named(self.layer, folder, model)
        if self.predictions and not model.classes:
            raise InputError(
                f"--predictions needs a model that learnt from labels to classify, and {folder} did not. Leave it out."
            )


class EmbedRequest(EmbedSettings):
    graph: Location = setting("What `partition` wrote. The model need not have seen it.", metavar="GRAPH")
    model: Location = setting("What `train` wrote.", metavar="MODEL")
    out: Location = setting("The embeddings' folder.", metavar="EMBEDDINGS")
    only: Location | tuple[str | int, ...] | list[Any] | None = setting(
        "Just these nodes: a,b,c, or a table of ids, or a .txt of one a line.", default=None, metavar="IDS"
    )
    align_to: Location | None = setting(
        "Rotate them into the space of this root of `nightly`.", default=None, metavar="ROOT"
    )


@job(EmbedRequest)
def embed(request: EmbedRequest) -> Result:
    """Write every node's embedding to Parquet, computed over all its neighbours.

    Examples:
      sagepipe embed --graph graph --model model --out embeddings
      sagepipe embed --graph tomorrow --model model --out scored --predictions --workers 2
      sagepipe embed --graph graph --model model --out two --only 17,42 --align-to nights
    """
    from partitioning.formats.nights import Root
    from partitioning.tables.ids import find_nodes, named_ids

    spec = embed_spec(Folder(request.graph), Folder(request.model), Folder(request.out), request)
    if isinstance(request.only, tuple):
        ids = named_ids(list(map(str, request.only)), spec.model.tables.id_column)
        spec = dataclasses.replace(spec, only=find_nodes(spec.graph, ids))
    if request.align_to is not None:
        night = Root(Folder(request.align_to)).newest_by_model(spec.model.fingerprint)
        if not night:
            raise InputError(
                f"No current night of {request.align_to} was made by {spec.model_folder}, so there is no rotation for "
                "it. Run `sagepipe nightly` with that model first."
            )
        spec = dataclasses.replace(spec, rotation=night.rotation(), space=night.manifest.space)
    with Launcher(request) as launcher:
        return make_embeddings(spec, request, launcher)


def embed_spec(graph_folder: Folder, model_folder: Folder, out: Folder, request: EmbedSettings) -> "EmbedSpec":
    """Opens the graph and the model, checks that they fit, and returns the spec for embedding every node."""
    from partitioning.formats.graph import Graph
    from pipeline.inference.spec import EmbedSpec, check_fit

    graph, model = Graph.open(graph_folder), ModelManifest.read(model_folder)
    check_fit(graph, model_folder, model)
    request.check_model(model_folder, model)
    return EmbedSpec(graph, model_folder, model, out, request.predictions, request.precision_for(model))


def make_embeddings(spec: "EmbedSpec", request: EmbedSettings, launcher: Launcher) -> Result:
    """Produces the embeddings' folder, and returns the command's result."""
    made_from: dict[str, Any] = {
        "graph": spec.graph.manifest.fingerprint,
        "model": spec.model.fingerprint,
        "--predictions": spec.predictions,
    }
    for name, array in {"set of --only ids": spec.only, "rotation": spec.rotation}.items():
        made_from[name] = None if array is None else fingerprint(array.tolist())
    made_from |= request.precision_change(spec.model)

    def make(staging: StagingArea) -> EmbeddingsManifest:
        urls = shared_files(staging, spec.graph.folder, spec.model_folder)
        return write_embeddings(dataclasses.replace(spec, out=staging.staged), request, launcher, urls)

    manifest = produce(spec.out, EmbeddingsManifest, made_from, request, make)
    return {"path": spec.out.url, "nodes": manifest.nodes, "dim": manifest.dim}


def write_embeddings(
    spec: "EmbedSpec", request: EmbedSettings, launcher: Launcher, urls: list[str]
) -> EmbeddingsManifest:
    """Writes the files of `spec`, and returns their manifest. A few nodes are not worth starting workers for."""
    from partitioning.formats.embeddings import write_rotation

    function = functools.partial(_on_worker, spec, request.on_workers())
    if spec.only is None:
        parts = launcher.run_on_workers(function, request.device, urls, "embed")
    else:
        parts = run_here(function, request.threads)
    with spec.out.recording() as files:
        if spec.rotation is not None:
            write_rotation(spec.out, spec.rotation)
    return spec.manifest(parts | files)


def _on_worker(spec: "EmbedSpec", settings: WorkerSettings) -> Any:
    from pipeline.inference.embed import embed

    return embed(spec, settings)
