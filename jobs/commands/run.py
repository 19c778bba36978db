"""`sagepipe run`: partition, train and embed in a row, on one cluster."""

import contextlib
import time

from jobs.cluster.launcher import Launcher
from jobs.commands.embed import EmbedSettings, embed_spec, make_embeddings
from jobs.commands.partition import TableInputs, make_graph
from jobs.commands.train import TrainJobSettings, make_model
from jobs.common import Result, job, timed
from partitioning.formats.manifest import ModelManifest, is_finished
from partitioning.io import Folder, InputError, Location, PartitionSettings, SagepipeError, handover, setting
from pipeline.config.settings import TrainSettings


class RunRequest(EmbedSettings, TrainJobSettings, PartitionSettings, TableInputs):
    out: Location = setting("Gets the folders graph, model and embeddings.", metavar="DIR")


@job(RunRequest)
def run(request: RunRequest) -> Result:
    """Partition, train and embed: from two tables to every node's embedding.

    Examples:
      sagepipe run --nodes lake/nodes --edges lake/edges --out out
      sagepipe run --nodes lake/nodes --edges lake/edges --out out --workers 2 --predictions
      sagepipe run --edges orders --src-type user --dst-type item --out out
    """
    if request.predictions and request.objective in ("unsupervised", "link"):
        raise InputError("--predictions needs a model that learns from labels. Leave it out, or use --objective both.")
    out = Folder(request.out)
    graph, model, settings = out / "graph", out / "model", request.subset(PartitionSettings)
    result: Result = {"path": out.url}

    def embed(model_folder: Folder, manifest: ModelManifest) -> None:
        started = time.monotonic()
        spec = embed_spec(graph, model_folder, manifest, out / "embeddings", request)
        result["embed"] = timed(make_embeddings(spec, request, launcher), started)

    def embed_beside_baselines(staged: Folder, manifest: ModelManifest) -> None:
        with contextlib.suppress(SagepipeError):  # the model is finished first, and the next try says what is wrong
            embed(staged, manifest)

    with Launcher(request) as launcher, handover.keeping(request.memory_gb):
        launcher.check(request.device, settings=request.subset(TrainSettings))
        if request.overwrite or not is_finished(model):
            baselines = ["pipeline.reports.baselines"] if request.nodes is not None and not request.no_report else []
            launcher.import_ahead("pipeline.training.train", *baselines)
        started = time.monotonic()
        result["partition"] = timed(make_graph(request, graph, settings, request, launcher), started)
        started = time.monotonic()
        trained = make_model(graph, model, request, launcher, embed_beside_baselines)
        result["train"] = timed(trained, started + result.get("embed", {}).get("seconds", 0))
        if "embed" not in result:
            embed(model, ModelManifest.read(model))
    return {name: result[name] for name in ("path", "partition", "train", "embed")}
