"""The tables that a graph is to be made from, found and checked."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from partitioning.build import metis
from partitioning.errors import InputError
from partitioning.graph import MAX_NODES
from partitioning.manifest import fingerprint
from partitioning.settings import PartitionSettings
from partitioning.storage import Folder, absolute
from partitioning.tables import columns as roles
from partitioning.tables.doubts import question_edges, question_nodes
from partitioning.tables.files import TableFile, changed_mid_job
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table

SHARD_BYTES = 24 << 20
EDGE_ROWS_PER_SHARD = 1 << 22
_BYTES_BESIDE_FEATURES = 64
_EDGE_ROWS_PER_NODE = 4  # a guess, where there is no node table


@dataclass(frozen=True)
class Inputs:
    """The files of the tables, as they were at one moment."""

    node_urls: list[str]
    edges_url: str
    files: dict[str, list[TableFile]]

    @classmethod
    def find(cls, node_urls: Sequence[str], edges_url: str) -> "Inputs":
        nodes, edges = list(dict.fromkeys(map(absolute, node_urls))), absolute(edges_url)
        return cls(nodes, edges, {url: list_files(url) for url in (*nodes, edges)})

    def versions(self) -> dict[str, str]:
        tables = {"node table": self.node_urls, "edge table": [self.edges_url]}
        return {
            name: fingerprint([file.identity for url in urls for file in self.files[url]])
            for name, urls in tables.items()
        }

    def snapshots(self) -> dict[str, dict[str, Any]]:
        """Which snapshot is read of each Delta or Iceberg table."""
        return {url: files[0].overlay.snapshot for url, files in self.files.items() if files[0].overlay}

    def refuse_overlap(self, out: Folder) -> None:
        for url in self.files:
            if f"{out}/".startswith(f"{url}/") or f"{url}/".startswith((f"{out}/nodes/", f"{out}/edges/")):
                raise InputError(f"The output {out} and the table {url} lie one in the other. Give another output.")

    def check_unchanged(self) -> None:
        for url, files in self.files.items():
            # A snapshot of Delta or Iceberg stays as it is, whatever is committed after it.
            if not files[0].overlay and (changed := set(files) ^ set(list_files(url))):
                raise changed_mid_job(min(file.url for file in changed))


@dataclass(frozen=True)
class Plan:
    """Tables whose columns have been checked. That costs Parquet its footers, and text one reading."""

    inputs: Inputs
    settings: PartitionSettings
    nodes: list[Table]
    edges: Table
    node_columns: roles.NodeColumns
    edge_columns: roles.EdgeColumns

    @classmethod
    def of(cls, inputs: Inputs, settings: PartitionSettings, names: dict[str, Any] | None = None) -> "Plan":
        """`names` are the `column_names` of an earlier plan, whose positions are to mean the same columns now."""
        names, wanted = names or {}, roles.wanted_of_nodes(settings)
        pinned = itertools.chain(names.get("nodes", []), itertools.repeat(None))
        nodes = [Table.open(url, inputs.files[url], wanted, next(pinned)) for url in inputs.node_urls]
        columns = roles.node_columns(nodes, settings) if nodes else None
        edges = Table.open(
            inputs.edges_url, inputs.files[inputs.edges_url], roles.wanted_of_edges(settings), names.get("edges")
        )
        ends = roles.edge_columns(edges, settings)
        plan = cls(inputs, settings, nodes, edges, columns or roles.columns_of_ends(edges, ends, settings), ends)
        plan.check_size(max((table.rows for table in nodes), default=0))
        question_nodes(nodes, plan.node_columns, settings)
        question_edges(edges, plan.edge_columns)
        return plan

    @property
    def column_names(self) -> dict[str, Any]:
        """For each table, the names of the columns that were given by their positions."""
        return {"nodes": [table.pieces[0].pinned for table in self.nodes], "edges": self.edges.pieces[0].pinned}

    @property
    def rows(self) -> dict[str, Any]:
        """Every row of the files, as read or as skipped for a reason."""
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

    @property
    def where_nodes_are(self) -> str:
        return " with ".join(self.inputs.node_urls) or self.inputs.edges_url

    @property
    def row_bytes(self) -> int:
        return 4 * self.node_columns.width + _BYTES_BESIDE_FEATURES * (1 + len(self.node_columns.categories))

    @property
    def shards(self) -> int:
        nodes = max((table.rows for table in self.nodes), default=self.edges.rows / _EDGE_ROWS_PER_NODE)
        needed = max(nodes * self.row_bytes / SHARD_BYTES, self.edges.rows / EDGE_ROWS_PER_SHARD)
        return self.settings.parts * math.ceil(needed / self.settings.parts)
