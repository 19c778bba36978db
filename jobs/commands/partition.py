"""`sagepipe partition`: from tables to a graph."""

import functools
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.manifest import GraphManifest, is_finished
from partitioning.io import Folder, Location, PartitionSettings, Settings, setting

if TYPE_CHECKING:
    from partitioning.build.plan import InputTables


class TableInputs(Settings):
    """Where the node and edge tables are."""

    nodes: Location | tuple[Location, ...] | list[Any] | None = setting(
        "The node table; given again, tables are joined on the id. [default: the ends of the edges]",
        default=(),
        metavar="URL",
    )
    edges: Location = setting("The edge table: a file, folder or glob, of Parquet or text.", metavar="URL")

    def find(self) -> "InputTables":
        """Lists the tables' files."""
        from partitioning.build.plan import InputTables

        return InputTables.find(list(map(str, self.nodes)) if isinstance(self.nodes, tuple) else [], str(self.edges))


class PartitionRequest(LaunchSettings, OutputSettings, PartitionSettings, TableInputs):
    out: Location = setting("The graph's folder.", metavar="GRAPH")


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
    inputs: "InputTables", out: Folder, settings: PartitionSettings, output: OutputSettings, launcher: Launcher
) -> Result:
    """Produces the graph's folder, and returns the command's result."""
    from partitioning.build.partition import build_graph
    from partitioning.build.plan import BuildPlan
    from partitioning.build.profile import log_profile
    from partitioning.formats.graph import Graph

    inputs.refuse_overlap(out)
    plan = functools.cache(lambda: BuildPlan.of(inputs, settings))
    if output.overwrite or not is_finished(out):
        plan()  # so that a mistake in the flags leaves the output as it was
    made_from = inputs.versions() | settings.changed(PartitionSettings)

    def make(staging: StagingArea) -> GraphManifest:
        urls = [*shared_files(staging), *(files[0].url for files in inputs.files.values())]
        return build_graph(plan(), staging.staged, launcher.task_runner(urls))

    manifest = produce(out, GraphManifest, made_from, output, make, only_validates=["--max-dangling"])
    log_profile(Graph(out, manifest))
    features = manifest.features + len(manifest.tables.categorical_columns)
    counts = {"path": out.url, "nodes": manifest.nodes, "edges": manifest.edges, "features": features}
    return counts | manifest.as_json("dropped", "rows", "snapshots")
