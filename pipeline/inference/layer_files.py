"""Checkpoints of layer-wise inference: each hidden layer, a file for each shard, so that any workers can go on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from torch import Tensor

from partitioning.formats.types import NodeType
from partitioning.io import Folder, log
from partitioning.io.storage import SCRATCH
from partitioning.io.tasks import finished, perform
from pipeline.runtime import resize
from pipeline.runtime.device import to_host_later
from pipeline.stores import Worker, as_tensor


class LayerFiles(ThreadPoolExecutor):
    """Saves a worker's rows of each layer in the background, as raw float32. Use it in a `with` block.

    The files are in the scratch folder of `out`, which only runs of the same job take over.
    """

    def __init__(self, out: Folder, worker: Worker) -> None:
        super().__init__(1)
        self._out = out
        self._group = worker.group
        self._rows = {
            name: {shard: rows for shard, rows in worker.shard_rows(name) if rows.stop > rows.start}
            for name in worker.books
        }
        self._saving: list[Future[None]] = []

    def count_finished(self, layers: list[list[NodeType]]) -> int:
        """Returns the last whole layer, counted from 1, or else 0. `layers` has the types of each. A collective."""
        for layer in range(len(layers), 0, -1):
            names = [_name(layer, name, shard) for name in layers[layer - 1] for shard in self._rows[name]]
            if not self._group.total(not all(finished(self._out, name) for name in names)):
                log.info("Resuming after layer %d.", layer)
                return layer
        return 0

    def load(self, layer: int, node_type: NodeType, table: Tensor) -> Tensor:
        """Fills `table` with a finished layer, and returns it."""
        for shard, rows in self._rows[node_type].items():
            values = np.frombuffer(self._out.read(f"{SCRATCH}/{_name(layer, node_type, shard)}"), np.float32)
            table[rows] = as_tensor(values).view(-1, table.shape[1])
        return table

    def save(self, layer: int, tables: dict[NodeType, Tensor]) -> None:
        """Starts to write a layer. A collective. If the workers are to be replaced, they stop here once it is saved."""
        self.wait()
        self._saving = [
            self.submit(self._write, _name(layer, name, shard), to_host_later(table[rows]))
            for name, table in tables.items()
            for shard, rows in self._rows[name].items()
        ]
        if self._group.total(resize.wanted.is_set()):
            self.wait()
            self._group.total(0)
            resize.stop_here()

    def wait(self) -> None:
        """Waits for the files that are being written, and raises any error of that."""
        for future in self._saving:
            future.result()

    def _write(self, name: str, rows: Callable[[], Tensor]) -> None:
        perform(self._out, name, lambda: self._out.write(f"{SCRATCH}/{name}", rows().numpy()))


def _name(layer: int, node_type: NodeType, shard: int) -> str:
    return f"layer-{layer}-{node_type}-{shard:05}"
