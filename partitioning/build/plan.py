"""The tables that a graph is to be made from, found and checked."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from partitioning.build import metis, propagation
from partitioning.formats.graph import MAX_NODES
from partitioning.io import Folder, InputError, PartitionSettings, fingerprint
from partitioning.io.storage import absolute
from partitioning.tables import columns as roles
from partitioning.tables.checks import warn_about_edges, warn_about_nodes
from partitioning.tables.files import TableFile, changed_mid_job
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table

SHARD_BYTES = 24 << 20
EDGE_ROWS_PER_SHARD = 1 << 22
_BYTES_BESIDE_FEATURES = 64
_EDGE_ROWS_PER_NODE = 4  # a guess, where there is no node table


@dataclass(frozen=True)
class InputTables:
    """The files of the node and edge tables, as they were when they were listed."""

    node_urls: list[str]
    edges_url: str
    files: dict[str, list[TableFile]]

    @classmethod
    def find(cls, node_urls: Sequence[str], edges_url: str) -> "InputTables":
        nodes, edges = list(dict.fromkeys(map(absolute, node_urls))), absolute(edges_url)
        return cls(nodes, edges, {url: list_files(url) for url in (*nodes, edges)})

    def versions(self) -> dict[str, str]:
        """Returns a fingerprint of the node tables and one of the edge table, which change when any file does."""
        tables = {"node table": self.node_urls, "edge table": [self.edges_url]}
        return {
            name: fingerprint([file.identity for url in urls for file in self.files[url]])
            for name, urls in tables.items()
        }

    def snapshots(self) -> dict[str, dict[str, Any]]:
        """Returns which snapshot is read of each Delta or Iceberg table."""
        return {url: files[0].snapshot_entry.snapshot for url, files in self.files.items() if files[0].snapshot_entry}

    def refuse_overlap(self, out: Folder) -> None:
        """Refuses an output that lies in a table's folder, or the other way round."""
        for url in self.files:
            if f"{out}/".startswith(f"{url}/") or f"{url}/".startswith((f"{out}/nodes/", f"{out}/edges/")):
                raise InputError(f"The output {out} and the table {url} lie one in the other. Give another output.")

    def check_unchanged(self) -> None:
        """Refuses tables that have gained, lost or changed a file since they were listed."""
        for url, files in self.files.items():
            # A snapshot of Delta or Iceberg stays as it is, whatever is committed after it.
            if not files[0].snapshot_entry and (changed := set(files) ^ set(list_files(url))):
                raise changed_mid_job(min(file.url for file in changed))


@dataclass(frozen=True)
class BuildPlan:
    """Opened tables, with the roles of their columns checked. That reads Parquet's footers, and all of any text."""

    inputs: InputTables
    settings: PartitionSettings
    nodes: list[Table]
    edges: Table
    node_columns: roles.NodeColumns
    edge_columns: roles.EdgeColumns

    @classmethod
    def of(cls, inputs: InputTables, settings: PartitionSettings, names: dict[str, Any] | None = None) -> "BuildPlan":
        """Opens and checks the tables.

        `names` are an earlier plan's `column_names`, whose positions keep their meaning.
        """
        names, options = names or {}, roles.node_read_options(settings)
        pinned = itertools.chain(names.get("nodes", []), itertools.repeat(None))
        nodes = [Table.open(url, inputs.files[url], options, next(pinned)) for url in inputs.node_urls]
        columns = roles.node_columns(nodes, settings) if nodes else None
        edges = Table.open(
            inputs.edges_url, inputs.files[inputs.edges_url], roles.edge_read_options(settings), names.get("edges")
        )
        ends = roles.edge_columns(edges, settings)
        plan = cls(inputs, settings, nodes, edges, columns or roles.columns_of_ends(edges, ends, settings), ends)
        plan.check_size(max((table.rows for table in nodes), default=0))
        warn_about_nodes(nodes, plan.node_columns, settings)
        warn_about_edges(edges, plan.edge_columns)
        return plan

    @property
    def column_names(self) -> dict[str, Any]:
        """For each table, the names of the columns that were given by their positions."""
        return {"nodes": [table.fragments[0].pinned for table in self.nodes], "edges": self.edges.fragments[0].pinned}

    @property
    def rows(self) -> dict[str, Any]:
        """The number of rows that are read, and of those that are skipped, by reason."""
        return {
            name: {
                "read": sum(table.rows for table in tables),
                "skipped": dict(sum((Counter(table.skipped) for table in tables), Counter[str]())),
            }
            for name, tables in {"nodes": self.nodes, "edges": [self.edges]}.items()
        }

    def check_size(self, nodes: int) -> None:
        if nodes > MAX_NODES:
            raise InputError(f"{self.where_nodes_are} has {nodes:,} nodes, and the limit is {MAX_NODES:,}.")
        if self.settings.method == "metis":
            metis.check_possible(nodes, self.edges.rows)
        elif self.settings.method == "propagation":
            propagation.check_possible(self.settings.parts)

    @property
    def where_nodes_are(self) -> str:
        return " with ".join(self.inputs.node_urls) or self.inputs.edges_url

    @property
    def row_bytes(self) -> int:
        """An estimate of one node's size in memory."""
        return 4 * self.node_columns.width + _BYTES_BESIDE_FEATURES * (1 + len(self.node_columns.categories))

    @property
    def shards(self) -> int:
        """The number of shards: a multiple of --parts that is large enough for each shard to be small."""
        nodes = max((table.rows for table in self.nodes), default=self.edges.rows / _EDGE_ROWS_PER_NODE)
        needed = max(nodes * self.row_bytes / SHARD_BYTES, self.edges.rows / EDGE_ROWS_PER_SHARD)
        return self.settings.parts * math.ceil(needed / self.settings.parts)
