"""`sagepipe partition`: from tables to a graph."""

import functools
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher
from jobs.commands.dry_run import log_warnings
from jobs.commands.encode_texts import with_encoded_texts
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import output_state, produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.manifest import GraphManifest, is_finished
from partitioning.io import Folder, InputError, Location, PartitionSettings, Settings, TableSettings, setting
from partitioning.io.settings import Frame
from partitioning.io.storage import SCRATCH
from pipeline.config.settings import DeviceSettings

if TYPE_CHECKING:
    from partitioning.construct.plan import BuildPlan
    from partitioning.schema.schema import Schema

_ONLY_VALIDATES = ["--max-dangling"]


class TableInputs(Settings):
    """Where the node and edge tables are."""

    nodes: Location | tuple[Location, ...] | list[Any] | Frame | None = setting(
        "The node table. Repeat the flag to join several tables on the id. [default: the ids in the edge table]",
        default=(),
        metavar="URL",
    )
    edges: Location | Frame | None = setting(
        "The edge table: a file, folder or glob, in Parquet or in a text format such as CSV.",
        default=None,
        metavar="URL",
    )
    schema: Location | None = setting(
        "In place of --nodes and --edges: a YAML file that lists tables and their keys, or node types and relations.",
        default=None,
        metavar="FILE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schema is None and self.edges is None:
            raise InputError("--edges is required, or else --schema.")
        if self.schema is not None and (self.nodes or self.edges is not None):
            raise InputError("--schema names the tables itself. Leave out --nodes and --edges.")

    def read_schema(self, flags: TableSettings) -> "Schema":
        """Returns the node types and relations, whose tables are read by `flags` unless a --schema says otherwise."""
        from partitioning.schema.files import read_schema
        from partitioning.schema.schema import Schema

        if self.schema is not None:
            return read_schema(str(self.schema), flags)
        node_tables = [str(url) for url in self.nodes] if isinstance(self.nodes, tuple) else []
        return Schema.from_flags(node_tables, str(self.edges), flags)


class PartitionRequest(DeviceSettings, LaunchSettings, OutputSettings, PartitionSettings, TableInputs):
    out: Location = setting("The output folder, for the graph.", metavar="GRAPH")


@job(PartitionRequest)
def partition(request: PartitionRequest) -> Result:
    """Turn tables of nodes and edges into a partitioned graph.

    Examples:
      sagepipe partition --nodes lake/nodes --edges lake/edges --out graph
      sagepipe partition --nodes 'users/*.parquet' --edges follows --id-column user_id \\
          --feature-columns age,spend --src-column follower --dst-column followed --directed --out graph
      sagepipe partition --edges follows.tsv.gz --out graph
      sagepipe partition --edges orders --src-type user --dst-type item --out graph
      sagepipe partition --schema schema.yaml --out graph
    """
    if "device" in request.given and not request.text_model:
        log_warnings(["--device has no effect, because --text-model is not given."])
    with Launcher(request) as launcher:
        partitioning = Partitioning(request, Folder(request.out), request.subset(PartitionSettings), request)
        return make_graph(partitioning, launcher)


class Partitioning:
    """A job that makes a graph in `out`. Its tables are listed at once, and opened when first needed."""

    def __init__(self, tables: TableInputs, out: Folder, settings: PartitionSettings, output: OutputSettings) -> None:
        from partitioning.construct.plan import InputTables

        self._named = tables.given
        self.out = out
        self.settings = settings
        self.output = output
        self.inputs = InputTables.find(tables.read_schema(settings.subset(TableSettings)))
        self.inputs.refuse_overlap(out)
        self.made_from = self.inputs.versions() | settings.changed(PartitionSettings)
        self._text_model = None
        if settings.text_model:
            self._text_model = _find_text_model(str(settings.text_model), self.inputs.schema)
            self.made_from["--text-model"] = "@".join(self._text_model)

    @functools.cached_property
    def build_plan(self) -> "BuildPlan":
        from partitioning.construct.plan import BuildPlan

        plan = BuildPlan.of(self.inputs, self.settings)
        if not self._text_model:
            return plan
        from pipeline.encoders.text_model import describe_text_model

        return plan.with_text_model(describe_text_model(*self._text_model))

    def warnings(self) -> list[str]:
        """Names the flags that have no effect on these tables."""
        from pipeline.config.unused_flags import unused_table_flags

        return unused_table_flags(self.build_plan, self._named)

    def output_state(self) -> str:
        """Says what would become of the output, or refuses it."""
        return output_state(self.out, GraphManifest, self.made_from, self.output, _ONLY_VALIDATES)


def _find_text_model(given: str, schema: "Schema") -> tuple[str, str]:
    """Returns the name and the revision of a --text-model, unless it would have nothing to encode."""
    from pipeline.encoders.text_model import find_text_model

    sources = [*schema.nodes.values(), *schema.edges.values()]
    if not any(source.settings.text_columns or source.settings.edge_text_columns for source in sources):
        raise InputError("--text-model needs text. Name it with --text-columns, or with `text-columns` in a schema.")
    return find_text_model(given)


def make_graph(partitioning: Partitioning, launcher: Launcher) -> Result:
    """Produces the graph's folder, and returns the command's result."""
    from partitioning.construct.partition import build_graph
    from partitioning.construct.profile import log_profile
    from partitioning.formats.graph import Graph

    out = partitioning.out
    output = partitioning.output
    if output.overwrite or not is_finished(out):
        log_warnings(partitioning.warnings())  # this opens the tables, so a mistake leaves the output as it was

    def make(staging: StagingArea) -> GraphManifest:
        urls = [*shared_files(staging), *(files[0].url for files in partitioning.inputs.files.values())]
        plan, _ = with_encoded_texts(partitioning.build_plan, staging.staged / SCRATCH / "text", None, launcher, urls)
        return build_graph(plan, staging.staged, launcher.task_runner(urls))

    manifest = produce(out, GraphManifest, partitioning.made_from, output, make, _ONLY_VALIDATES)
    log_profile(Graph(out, manifest))
    features = manifest.features
    for nodes in manifest.node_types.values():
        features += len(nodes.tables.categorical_columns) + len(nodes.word_columns) + len(nodes.timestamp_columns)
    counts = {"path": out.url, "nodes": manifest.nodes, "edges": manifest.edges, "features": features}
    if manifest.typed:
        counts["types"] = {name: nodes.nodes for name, nodes in manifest.node_types.items()}
        counts["relations"] = {name: relation.edges for name, relation in manifest.relations.items()}
    return counts | manifest.as_json("dropped", "rows", "snapshots")
