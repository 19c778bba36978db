"""The three jobs in a row, on one cluster."""

import time
from dataclasses import dataclass, field

from jobs.cluster.launcher import Launcher
from jobs.commands.embed import Embedding, make_embeddings, order_for
from jobs.commands.partition import Tables, make_graph
from jobs.commands.train import Training, make_model
from jobs.job import Result, job, timed
from partitioning.errors import InputError
from partitioning.settings import Location, PartitionSettings, about
from partitioning.storage import Folder
from pipeline.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class RunRequest(Embedding, Training, PartitionSettings, Tables):
    out: Location = field(metadata=about("Gets the folders graph, model and embeddings.", metavar="DIR"))


@job(RunRequest)
def run(request: RunRequest) -> Result:
    """Partition, train and embed: from two tables to every node's embedding.

    Examples:
      sagepipe run --nodes lake/nodes --edges lake/edges --out out
      sagepipe run --nodes lake/nodes --edges lake/edges --out out --workers 2 --predictions
    """
    if request.predictions and request.objective == "unsupervised":
        raise InputError("--predictions needs a model that learns from labels. Leave it out, or use --objective both.")
    out = Folder(request.out)
    graph, model, settings = out / "graph", out / "model", request.subset(PartitionSettings)
    result: Result = {"path": out.url}
    with Launcher(request) as launcher:
        launcher.check(request.device, settings=request.subset(TrainSettings))
        for name, make in {
            "partition": lambda: make_graph(request.find(), graph, settings, request, launcher),
            "train": lambda: make_model(graph, model, request, launcher),
            "embed": lambda: make_embeddings(order_for(graph, model, out / "embeddings", request), request, launcher),
        }.items():
            started = time.monotonic()
            result[name] = timed(make(), started)
    return result
