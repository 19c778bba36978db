"""What a job asks its workers to embed. `embed_plan` makes it."""

import fnmatch
from dataclasses import dataclass, field

import numpy as np

from partitioning.formats.embeddings import part_file
from partitioning.formats.graph import Graph
from partitioning.formats.inventory import PARTS
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import Digest, Folder
from partitioning.tables.pairs import PairTargets
from partitioning.tables.targets import Targets
from pipeline.config.resources import useful_embedding_gpus
from pipeline.config.settings import TrainSettings

_ABOUT_CLASSES = ("classes", "multilabel", "positive_class", "class_weights", "threshold")


@dataclass(frozen=True)
class EmbedSpec:
    """The graph, the model and the output of one inference job."""

    graph: Graph
    model_folder: Folder
    model: ModelManifest
    out: Folder
    types: list[NodeType]  # those that are written
    predictions: bool  # for the model's target type
    precision: str = "auto"
    rotations: dict[NodeType, np.ndarray] = field(default_factory=dict)  # orthogonal, to multiply the embeddings by
    space: str | None = None  # the fingerprint of the model whose space the rotations lead to
    only: np.ndarray | None = None  # sorted nodes of the one type, if not all are wanted
    splits: bool = True  # predictions come with each node's split
    finite_only: bool = True  # an embedding that is not finite is an error
    at: float | None = None  # as of when they are embedded, if anything in the graph depends on time
    targets: Targets | None = None  # in place of the nodes, its rows are embedded, each at its time
    absent: dict[NodeType, np.ndarray] = field(default_factory=dict)  # sorted nodes that are not written

    def present(self, node_type: NodeType, nodes: np.ndarray) -> np.ndarray | slice:
        """Returns what picks, from some nodes, those that are written."""
        return ~np.isin(nodes, self.absent[node_type]) if node_type in self.absent else slice(None)

    def file(self, node_type: NodeType, shard: int) -> str:
        return part_file(shard, node_type if self.graph.typed else None)

    def predicts(self, node_type: NodeType) -> bool:
        """Returns whether the rows of a type get predictions. With a model of pairs, only pairs do."""
        if self.model.labelled_relation and not self.pairs:
            return False
        return self.predictions and node_type == self.model.target_type

    @property
    def pairs(self) -> PairTargets | None:
        """The `targets`, if their rows are pairs."""
        return self.targets if isinstance(self.targets, PairTargets) else None

    def useful_gpus(self, memory: float) -> int:
        """Returns the most GPUs that make this job faster, on machines with `memory` bytes."""
        rows = self.targets.num_rows if self.targets else self.graph.manifest.nodes
        return useful_embedding_gpus(self.graph, TrainSettings(**self.model.settings), rows, memory)

    def manifest(self, contents: dict[str, Digest]) -> EmbeddingsManifest:
        """Returns the manifest of the embeddings, given the digests of their files."""
        model = self.model
        typed = self.graph.typed
        rows = {name: self.rows_written(name) for name in self.types}
        return EmbeddingsManifest(
            nodes=sum(rows.values()),
            at=None if self.targets else self.at,
            of_targets=bool(self.targets),
            regression=self.predictions and bool(model.label_scale),
            dim=model.settings["dim"],
            files=self._files_written(contents),
            graph=self.graph.manifest.fingerprint,
            model=model.fingerprint,
            space=self.space or model.fingerprint,
            rotated=bool(self.rotations),
            types=rows if typed else None,
            target_type=model.target_type if typed else None,
            relation=model.relation,
            shared_space=list(dict.fromkeys(model.shared_space)),
            contents=contents,
            **(model.as_json(*_ABOUT_CLASSES) if self.predictions else {}),
        )

    def rows_written(self, node_type: NodeType) -> int:
        if self.targets:
            return self.targets.num_rows
        if self.only is not None:
            return len(self.only)
        return self.graph.node_sets[node_type].num_nodes - len(self.absent.get(node_type, ()))

    def _files_written(self, contents: dict[str, Digest]) -> list[str]:
        if self.targets:
            return sorted(fnmatch.filter(contents, f"*{PARTS}"))
        files = []
        for name in self.types:
            sizes = self.graph.node_sets[name].shard_sizes if self.only is None else [len(self.only)]
            files += [self.file(name, shard) for shard, size in enumerate(sizes) if size]
        return files
