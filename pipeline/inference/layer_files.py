"""Checkpoints of layer-wise inference: each hidden layer, a file for each shard, so that any workers can go on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from torch import Tensor

from partitioning.io import Folder, log
from partitioning.io.tasks import SCRATCH, finished, perform
from pipeline.runtime import resize
from pipeline.runtime.device import to_host_later
from pipeline.stores import Worker, as_tensor


class LayerFiles(ThreadPoolExecutor):
    """Saves a worker's rows of each layer in the background, as raw float32. Use it in a `with` block.

    The files are in the scratch folder of `out`, which only runs of the same job take over.
    """

    def __init__(self, out: Folder, worker: Worker) -> None:
        super().__init__(1)
        nodes, self._out, self._group = worker.graph.nodes, out, worker.group
        spans, first = (
            {shard: nodes.span(shard) for shard in worker.own_shards(nodes)},
            worker.books[nodes.type].own_span.start,
        )
        self._rows = {shard: slice(span.start - first, span.stop - first) for shard, span in spans.items() if span}
        self._saving: list[Future[None]] = []

    def count_finished(self, layers: int) -> int:
        """Returns the last of so many layers whose files are all whole, counted from 1, or else 0. A collective."""
        for layer in range(layers, 0, -1):
            if not self._group.total(not all(finished(self._out, _name(layer, shard)) for shard in self._rows)):
                log.info("Resuming after layer %d.", layer)
                return layer
        return 0

    def load(self, layer: int, table: Tensor) -> Tensor:
        """Fills `table` with a finished layer, and returns it."""
        for shard, rows in self._rows.items():
            values = np.frombuffer(self._out.read(f"{SCRATCH}/{_name(layer, shard)}"), np.float32)
            table[rows] = as_tensor(values).view(-1, table.shape[1])
        return table

    def save(self, layer: int, table: Tensor) -> None:
        """Starts to write a layer. A collective. If the workers are to be replaced, they stop here once it is saved."""
        self.wait()
        self._saving = [
            self.submit(self._write, _name(layer, shard), to_host_later(table[rows]))
            for shard, rows in self._rows.items()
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


def _name(layer: int, shard: int) -> str:
    return f"layer-{layer}-{shard:05}"
