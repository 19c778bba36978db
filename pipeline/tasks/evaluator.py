"""An `Evaluator` scores a model on held-out examples, which stay spread over the workers."""

import abc
from typing import ClassVar, NamedTuple

from torch import Tensor

from partitioning.formats.manifest import Scores
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Seeds


class Computed(NamedTuple):
    """The seeds of one list that a worker has computed, and their outputs, on the host."""

    seeds: Seeds
    outputs: Tensor


class Evaluator(abc.ABC):
    """Names some nodes, reduces their embeddings to `outputs` a few at a time, and then scores all of those."""

    # If false, validation during training embeds the nodes from sampled neighbours, on any worker and in any order.
    needs_exact_inference: ClassVar[bool] = False

    @abc.abstractmethod
    def seed_lists(self) -> list[Seeds]:
        """Returns lists of the nodes that it needs and this worker owns, on the host, sorted unless they have times."""

    def outputs(self, z: Tensor, seeds: Seeds) -> Tensor:
        """Returns a row for each of some `seeds`, from their embeddings `z`. By default that is the embedding.

        This may run inside a CUDA graph, so it must not wait for the host.
        """
        return z.float()

    @abc.abstractmethod
    def score(self, computed: list[Computed], group: ProcessGroup) -> Scores:
        """Returns the metrics, and perhaps a "loss", over all workers. A collective.

        Args:
            computed: One for each of the `seed_lists`.
            group: The workers.
        """
