"""Opens a graph's folder as its node sets and edge sets."""

import itertools
from typing import Self

import numpy as np

from partitioning.formats.graph.columns import edge_columns_dtype
from partitioning.formats.graph.edge_set import Edges, EdgeSet
from partitioning.formats.graph.node_set import NodeSet
from partitioning.formats.manifest import GraphManifest
from partitioning.formats.types import EdgeType, NodeType, known_name
from partitioning.io import Folder, InputError, listed


class Graph:
    """A partitioned graph in a folder, as its node sets and edge sets. Opening it reads only the manifest."""

    def __init__(self, folder: Folder, manifest: GraphManifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.typed = manifest.typed
        inventory = manifest.inventory(folder)
        following = iter(manifest.shards)  # type after type
        shards = {name: list(itertools.islice(following, stats.shards)) for name, stats in manifest.node_types.items()}
        self.node_sets = {
            name: NodeSet(
                inventory=inventory,
                fingerprint=manifest.fingerprint,
                table=manifest.layout.node_table(name),
                shard_sizes=[shard.nodes for shard in shards[name]],
                type=name,
                feature_columns=stats.feature_columns,
                categorical_columns=list(stats.tables.categorical_columns),
                text_columns=stats.word_columns,
                timestamp_columns=stats.timestamp_columns,
                label_type=stats.label_type,
                clusters=1 if manifest.method == "hash" else manifest.parts,
                version_counts=[shard.versions for shard in shards[name]] if stats.versioned else None,
                delay=manifest.delay_of(stats),
            )
            for name, stats in manifest.node_types.items()
        }
        self.edge_sets: dict[EdgeType, EdgeSet] = {}
        for name, relation in manifest.relations.items():
            directions = relation.edge_types(name)
            for edge_type, reverse in zip(directions, reversed(directions), strict=True):
                src_type, direction_name, dst_type = edge_type
                self.edge_sets[edge_type] = EdgeSet(
                    inventory=inventory,
                    fingerprint=manifest.fingerprint,
                    table=manifest.layout.edge_table(edge_type),
                    shard_sizes=[shard.edges_by_relation[direction_name] for shard in shards[dst_type]],
                    type=edge_type,
                    src=self.node_sets[src_type],
                    dst=self.node_sets[dst_type],
                    relation=name,
                    reverse=reverse if relation.undirected or reverse != edge_type else None,
                    columns=edge_columns_dtype(relation),
                    split=relation.split if relation.tables.edge_split_column else None,
                    delay=manifest.delay_of(relation),
                )

    @classmethod
    def open(cls, folder: Folder) -> Self:
        return cls(folder, GraphManifest.read(folder))

    @property
    def delays(self) -> dict[EdgeType, float]:
        """The `delay` of each edge set that has times."""
        return {edge_type: edge_set.delay for edge_type, edge_set in self.edge_sets.items() if edge_set.timed}

    def edges_into(self, node_type: NodeType) -> list[EdgeSet]:
        """Returns the edge sets along which nodes of one type get messages."""
        return [edge_set for edge_set in self.edge_sets.values() if edge_set.dst.type == node_type]

    def describes_without(self, edge_set: EdgeSet) -> bool:
        """Returns whether the destinations of an edge set have features, or get messages along any other."""
        node_type = edge_set.dst.type
        return self.manifest.node_types[node_type].has_features or len(self.edges_into(node_type)) > 1

    def edges_from(self, edge_set: EdgeSet, nodes: np.ndarray) -> Edges:
        """Reads all edges that leave some sorted nodes, in no particular order."""
        if edge_set.reverse:
            found = self.edge_sets[edge_set.reverse].into(nodes)
            return Edges(found.src, found.dst, found.edata)
        batches = (edges for shard in edge_set.shards for edges in edge_set.read(shard))
        return Edges.joined([edge_set.empty(), *(edges.where(np.isin(edges.src, nodes)) for edges in batches)])

    def in_degrees(self, node_type: NodeType, shard: int) -> np.ndarray:
        """Counts the edges, of all splits and of the relations without times, that lead to each node of one shard."""
        span = self.node_sets[node_type].span(shard)
        degrees = np.zeros(len(span), np.int64)
        for edge_set in self.edges_into(node_type):
            if not edge_set.timed:
                for edges in edge_set.read(shard):
                    degrees += np.bincount(edges.dst - span.start, minlength=len(span))
        return degrees

    def predicted(self, name: str | None, touching: NodeType | None = None) -> EdgeSet:
        """Returns the edges that --relation names, from source to destination, among those `touching` any given type.

        Without a name it takes the only relation, or the only one whose edges the user has split.
        """
        relations = {key: stats for key, stats in self.manifest.relations.items() if touching in (None, *stats.ends)}
        where = f"the type {touching} of {self.folder}" if touching else self.folder
        if name is None:
            likely = [key for key, stats in relations.items() if stats.tables.edge_split_column] or list(relations)
            if len(likely) > 1:
                raise InputError(f"{where} has several relations: {listed(likely)}. Choose one with --relation.")
            (name,) = likely
        relation = relations[known_name(name, list(relations), "--relation", where)]
        return self.edge_sets[relation.edge_types(name)[0]]

    def labelled(self, target_type: NodeType | None = None) -> NodeSet | None:
        """Returns the node set that --target-type names, or else the one that has labels, if there is one."""
        name = target_type or self.manifest.target_type
        if name:
            return self.node_sets[known_name(name, list(self.node_sets), "--target-type", self.folder)]
        found = [name for name, node_set in self.node_sets.items() if node_set.label_type]
        if len(found) > 1:
            raise InputError(f"Several types of {self.folder} have labels: {listed(found)}. Give --target-type.")
        return self.node_sets[found[0]] if found else None

    @property
    def nodes(self) -> NodeSet:
        """The node set of a graph that has only one."""
        (only,) = self.node_sets.values()
        return only

    @property
    def edges(self) -> EdgeSet:
        """The edge set of a graph that has only one."""
        (only,) = self.edge_sets.values()
        return only
