"""`sagepipe run`: partition, train and embed in a row, on one cluster."""

import time

from jobs.cluster.launcher import Launcher
from jobs.commands.embed import EmbedSettings, embed_spec, make_embeddings
from jobs.commands.partition import TableInputs, make_graph
from jobs.commands.train import TrainJobSettings, make_model
from jobs.common import Result, job, timed
from partitioning.io import Folder, InputError, Location, PartitionSettings, setting
from pipeline.settings import TrainSettings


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
    with Launcher(request) as launcher:
        launcher.check(request.device, settings=request.subset(TrainSettings))
        for name, make in {
            "partition": lambda: make_graph(request, graph, settings, request, launcher),
            "train": lambda: make_model(graph, model, request, launcher),
            "embed": lambda: make_embeddings(embed_spec(graph, model, out / "embeddings", request), request, launcher),
        }.items():
            started = time.monotonic()
            result[name] = timed(make(), started)
    return result
