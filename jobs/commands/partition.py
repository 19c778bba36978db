"""Tables to a graph."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher
from jobs.job import Result, job
from jobs.output import produce, shared
from jobs.settings import LaunchSettings, OutputSettings
from partitioning.progress import log
from partitioning.settings import Location, PartitionSettings, Settings, about
from partitioning.storage import Folder

if TYPE_CHECKING:
    from partitioning.build.partition import Inputs


@dataclass(frozen=True, kw_only=True)
class Tables(Settings):
    nodes: Location = field(metadata=about("The node table: a file, folder or glob, local or fsspec.", metavar="URL"))
    edges: Location = field(metadata=about("The edge table.", metavar="URL"))

    def find(self) -> "Inputs":
        from partitioning.build.partition import Inputs

        return Inputs.find(str(self.nodes), str(self.edges))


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
    """
    with Launcher(request) as launcher:
        return make_graph(request.find(), Folder(request.out), request.only(PartitionSettings), request, launcher)


def make_graph(
    inputs: "Inputs", out: Folder, settings: PartitionSettings, output: OutputSettings, launcher: Launcher
) -> Result:
    from partitioning.build.partition import Plan, build_graph

    inputs.refuse_overlap(out)
    plan = Plan.of(inputs, settings)
    made_from = inputs.versions() | settings.changed(PartitionSettings)
    urls = [*shared(out), inputs.nodes[0].url, inputs.edges[0].url]
    manifest = produce(out, "graph", made_from, output, lambda: build_graph(plan, out, launcher.tasks(urls)))
    log_profile(manifest)
    return {"path": out.url, **{key: manifest[key] for key in ("nodes", "edges", "features", "dropped")}}


def log_profile(graph: dict[str, Any]) -> None:
    log.info(
        "Graph: {nodes:,} nodes, {edges:,} directed edges, {features:,} features. Dropped edge rows: "
        "{dropped[dangling]:,} dangling, {dropped[duplicate]:,} duplicate, {dropped[self_loop]:,} self-loops.".format(
            **graph
        )
    )
    if graph["missing_values"]:
        log.warning(f"{graph['missing_values']:,} feature values are missing. They take their column's training mean.")
