"""A run's checkpoints: the first worker writes the dense state, and every worker its own learned id vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from partitioning.formats.checkpoint import CheckpointFiles, CheckpointHeader, LoopPosition
from partitioning.formats.encoding import Encoding
from partitioning.formats.types import NodeType
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.stores import Worker

IdState = dict[NodeType, dict[str, Tensor]]
"""For each type with id vectors, some tensors that have a row for each node that the worker owns."""


class Checkpoint(NamedTuple):
    """All that a resumed run needs in order to end with the weights of an unbroken one."""

    tensors: dict[str, Tensor]
    position: LoopPosition
    encodings: dict[NodeType, Encoding]  # kept, with the scalers, since other workers would fit slightly other ones
    id_files: dict[NodeType, list[str]]
    has_link: bool  # whether a regression head's weights are for a link function


class Checkpoints:
    """Saves and finds one run's checkpoints. `save` is a collective if there are id vectors, and `latest` always."""

    def __init__(self, files: CheckpointFiles, worker: Worker) -> None:
        self._files = files
        self._worker = worker
        self._group = worker.group

    def save(
        self,
        encoders: dict[NodeType, NodeEncoder],
        steps: int,
        tensors: dict[str, Tensor],
        ids: IdState,
        position: LoopPosition,
    ) -> None:
        id_files = {node_type: self._save_ids(steps, node_type, state) for node_type, state in ids.items()}
        if self._group.rank:
            return
        encodings = {node_type: encoder.encoding for node_type, encoder in encoders.items()}
        header = bytearray(CheckpointHeader(self._files.run, position, encodings, id_files).to_bytes())
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        for node_type, encoder in encoders.items():
            tensors |= encoder.tensors(node_type)
        tensors["header"] = torch.frombuffer(header, dtype=torch.uint8)
        self._files.write(steps, safetensors.torch.save(tensors))

    def _save_ids(self, steps: int, node_type: NodeType, state: dict[str, Tensor]) -> list[str]:
        """Writes a file for each of the worker's shards, and returns the names of all workers' files."""
        names = []
        for shard, rows in self._worker.shard_rows(node_type):
            data = safetensors.torch.save({name: tensor[rows].cpu() for name, tensor in state.items()})
            names.append(self._files.write_ids(steps, f"{node_type}-{shard:05}", data))
        return [name for of_worker in self._group.all_gather_object(names) for name in of_worker]

    def latest(self) -> Checkpoint | None:
        """Returns the run's newest undamaged checkpoint, if it has one."""
        candidates = iter(()) if self._group.rank else self._newest_first()
        while True:
            found: Checkpoint | None = self._group.all_gather_object(next(candidates, None))[0]
            if found is None:
                return None
            workers_with_damage = self._group.total(not self._has_own_id_files(found))
            if not workers_with_damage:
                return found

    def _has_own_id_files(self, checkpoint: Checkpoint) -> bool:
        return all(
            self._files.read(names[shard])
            for node_type, names in checkpoint.id_files.items()
            for shard, _ in self._worker.shard_rows(node_type)
        )

    def _newest_first(self) -> Iterator[Checkpoint]:
        for url, data in self._files.newest_first():
            tensors = safetensors.torch.load(data)
            header = CheckpointHeader.parse(tensors.pop("header").numpy().tobytes(), url)
            if header.run == self._files.run:
                yield Checkpoint(tensors, header.position, header.encodings, header.id_files, header.format_version > 3)

    def load_ids(self, checkpoint: Checkpoint, ids: IdState) -> None:
        """Overwrites the worker's tensors with those of a checkpoint, which any number of workers may have written."""
        for node_type, state in ids.items():
            for shard, rows in self._worker.shard_rows(node_type):
                stored = safetensors.torch.load(self._files.folder.read(checkpoint.id_files[node_type][shard]))
                for name, tensor in state.items():
                    tensor[rows] = stored[name]
