"""The name of every stored file, folder and tensor. docs/formats.md says what each holds.

Released folders have these names, so none may change. Those that depend on whether a graph has types come from a
`Layout`. The weights of a model's modules are named by their `state_dict`.
"""

from dataclasses import dataclass

from partitioning.formats.types import EDGE_TYPE, NODE_TYPE, EdgeType, NodeType, TextModel

# In any output
MANIFEST = "_manifest.json"
CLAIM = "_job.json"
WORK = "_work"
LOCK = "_lock"

# In a model
WEIGHTS = "model.safetensors"
PAIR_HEAD = "pair_head.safetensors"
TRAINED_ON = "trained_on.safetensors"
CHECKPOINTS = "_checkpoints"
REPORT = "report.html"
REPORT_METRICS = "metrics.jsonl"
TUNED_SETTINGS = "settings.yaml"
TRIALS = "trials.csv"
PROFILE_PREFIX = "profile."  # of the tensors that describe the training tables

# In a folder of embeddings
PARTS = "part-?????.parquet"  # matches any `part_file`
ROTATION = "_rotation.npy"

# In a night, beside those
CHANGES = "_changes"
STATE = "_state"  # each vector as the change feed last reported it
RECOMMENDATIONS = "_recommendations"
SCORES = "_scores"  # the flat table of a model of nodes
AWAITING = "_awaiting"  # samples of what was published, until their outcome is known
PREDICTIONS = "_predictions"  # of a model of pairs
EDGE_SAMPLE = "_edge_sample"
NODE_SAMPLE = "_node_sample"
NIGHT_REPORT = "_report"
TEXT_VECTORS = "_text"
CANDIDATES = f"{RECOMMENDATIONS}/_candidates.json"  # the ids of --candidates

# In a root of nights
LATEST = "_latest.json"
METRICS = "_metrics.jsonl"
HELD = "_held"
INPUTS = "_inputs"  # the graph and the model of the latest night, in a folder that is named by its id
NIGHT_PREFIX = "date="


@dataclass(frozen=True)
class Layout:
    """Where a graph and its embeddings keep each node type and relation. Without types, no name mentions one."""

    typed: bool

    def node_table(self, node_type: NodeType) -> str:
        """Returns the folder, within a graph, of a node set's shards."""
        return f"nodes/{node_type}" if self.typed else "nodes"

    def edge_table(self, edge_type: EdgeType) -> str:
        """Returns the folder, within a graph, of an edge set's shards."""
        _, relation, _ = edge_type
        return f"edges/{relation}" if self.typed or edge_type != EDGE_TYPE else "edges"

    def embeddings_prefix(self, node_type: NodeType) -> str:
        """Returns what the paths of one type's files start with, within a folder of embeddings."""
        return f"{type_folder(node_type)}/" if self.typed else ""

    def embeddings_file(self, node_type: NodeType, shard: int) -> str:
        return self.embeddings_prefix(node_type) + part_file(shard)

    def rotation_file(self, node_type: NodeType) -> str:
        return self.embeddings_prefix(node_type) + ROTATION


def version_table(node_table: str) -> str:
    """Returns the folder, or the file, that has all versions of the nodes in a `node_table` or one of its shards."""
    return node_table.replace("nodes", "versions", 1)


def edge_label_table(relation: str) -> str:
    """Returns the folder, within a graph, of the rows of a relation that has labels."""
    return f"labels/{relation}"


def shard_file(table: str, shard: int) -> str:
    """Returns the path, within a graph, of one shard of a node, version or edge table."""
    return f"{table}/shard-{shard:05}.parquet"


def part_file(number: int) -> str:
    """Returns the name of one file of a table that the user reads, such as embeddings or recommendations."""
    return f"part-{number:05}.parquet"


def type_folder(node_type: NodeType) -> str:
    return f"type={node_type}"


def id_vectors_file(node_type: NodeType, shard: int) -> str:
    """Returns the path, within a model, of one shard of learned id vectors."""
    return f"ids/{node_type}/shard-{shard:05}.safetensors"


def input_tensor(node_type: NodeType, name: str) -> str:
    """Returns the name, among a model's weights, of the "mean", "scale" or "profile" of one type's features."""
    return f"input.{name}" if node_type == NODE_TYPE else f"input.{node_type}.{name}"


def stored_tensor_name(name: str) -> str:
    """Returns what a model's and a checkpoint's files call the tensor that torch has under `name`."""
    if name.startswith("edges.encoders.") and name.endswith(".categories.words"):
        return name.removesuffix("categories.words") + "words"
    return name


def edge_encoder_prefix(edge_type: EdgeType) -> str:
    """Returns what the names of one edge type's encoder's tensors start with."""
    return f"edges.encoders.{':'.join(edge_type)}."


def edge_profile_tensor(relation: str) -> str:
    """Returns the name under which a model keeps the profile of a relation's features."""
    return f"edges.{relation}.profile"


def node_sample_file(node_type: NodeType) -> str:
    """Returns the path, within a night, of the features of some nodes."""
    return f"{NODE_SAMPLE}/{node_type}.safetensors"


def known_nodes_file(node_type: NodeType) -> str:
    """Returns the path, within a night, of the sample by which the next night tells which nodes are new."""
    return f"{NODE_SAMPLE}/{node_type}.known.safetensors"


def text_vectors_prefix(model: TextModel) -> str:
    """Returns what the paths, within a night, of one text model's vectors start with."""
    return f"{TEXT_VECTORS}/{model.revision[:16]}-"


def text_vectors_file(model: TextModel, number: int) -> str:
    return f"{text_vectors_prefix(model)}{number:06}.parquet"


def edge_sample_file(relation: str) -> str:
    """Returns the path, within a night, of the id hashes of some edges."""
    return f"{EDGE_SAMPLE}/{relation}.parquet"


def known_edges_file(relation: str) -> str:
    """Returns the path, within a night, of the sample by which the next night tells which edges are new."""
    return f"{EDGE_SAMPLE}/{relation}.known.safetensors"
