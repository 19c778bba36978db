"""Tables to a graph."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher
from jobs.job import Result, job
from jobs.output import produce, shared
from jobs.settings import LaunchSettings, OutputSettings
from jobs.work import Work
from partitioning.manifest import is_finished
from partitioning.settings import Location, PartitionSettings, Settings, about
from partitioning.storage import Folder

if TYPE_CHECKING:
    from partitioning.build.plan import Inputs


@dataclass(frozen=True, kw_only=True)
class Tables(Settings):
    nodes: Location | tuple[Location, ...] | list[Any] | None = field(
        default=(),
        metadata=about(
            "The node table; given again, tables are joined on the id. [default: the ends of the edges]", metavar="URL"
        ),
    )
    edges: Location = field(
        metadata=about("The edge table: a file, folder or glob, of Parquet or text.", metavar="URL")
    )

    def find(self) -> "Inputs":
        from partitioning.build.plan import Inputs

        return Inputs.find(list(map(str, self.nodes)) if isinstance(self.nodes, tuple) else [], str(self.edges))


@dataclass(frozen=True, kw_only=True)
class PartitionRequest(LaunchSettings, OutputSettings, PartitionSettings, Tables):
    out: Location = field(metadata=about("The graph's folder.", metavar="GRAPH"))


@job(PartitionRequest)
def partition(request: PartitionRequest) -> Result:
    """Turn a node table and an edge table into a partitioned graph.

    Examples:
      sagepipe partition --nodes lake/nodes --edges lake/edges --out graph
      sagepipe partition --nodes 'users/*.parquet' --edges follows --id-column user_id \\
          --feature-columns age,spend --src-column follower --dst-column followed --directed --out graph
      sagepipe partition --edges follows.tsv.gz --out graph
    """
    with Launcher(request) as launcher:
        return make_graph(request.find(), Folder(request.out), request.subset(PartitionSettings), request, launcher)


def make_graph(
    inputs: "Inputs", out: Folder, settings: PartitionSettings, output: OutputSettings, launcher: Launcher
) -> Result:
    from partitioning.build.partition import build_graph
    from partitioning.build.plan import Plan
    from partitioning.graph import Graph
    from partitioning.profile import log_profile

    inputs.refuse_overlap(out)
    plan = functools.cache(lambda: Plan.of(inputs, settings))
    if output.overwrite or not is_finished(out):
        plan()  # so that a mistake in the flags leaves the output as it was
    made_from = inputs.versions() | settings.changed(PartitionSettings)

    def make(work: Work) -> dict[str, Any]:
        urls = [*shared(work), *(files[0].url for files in inputs.files.values())]
        return build_graph(plan(), work.staged, launcher.tasks(urls))

    manifest = produce(out, "graph", made_from, output, make, only_judges=["--max-dangling"])
    log_profile(graph := Graph(out, manifest))
    features = graph.features + len(graph.categories)
    return {
        "path": out.url,
        "nodes": graph.nodes,
        "edges": graph.edges,
        "features": features,
        "dropped": manifest["dropped"],
        **{key: manifest.get(key) for key in ("rows", "snapshots")},
    }
