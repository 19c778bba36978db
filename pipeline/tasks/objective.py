"""An `Objective` is a task's part in a training step: from seeds to nodes to embed, and from embeddings to a loss."""

import abc
from typing import Generic, TypeVar

from torch import Tensor

from pipeline.heads.head import Head
from pipeline.nn.model import Model
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store

HeadType = TypeVar("HeadType", bound=Head)
SeedsType = TypeVar("SeedsType", bound=Seeds)


class Objective(abc.ABC, Generic[HeadType, SeedsType]):
    """A step calls `nodes_to_embed` before it samples, and `loss` after the forward pass. Both may be collectives."""

    min_spread = 0.001  # embeddings that lie closer together than this are reported as collapsed
    capturable = True  # it has fixed shapes and never waits for the host, so a CUDA graph can hold it
    draws_negatives = False  # a step's memory grows with --negatives

    def init_layers(self, model: Model) -> None:
        """Sets a new model's layers before training, if the objective knows better than their random weights."""

    def nodes_to_embed(self, store: Store, seeds: SeedsType, keys: RandomKeys) -> Query:
        """Returns the nodes whose embeddings the loss needs, which by default are just the seeds.

        The query's `ends` are one list of nodes, or two for the ends of edges.

        Args:
            store: The graph as training sees it.
            seeds: This worker's part of the batch, on the device.
            keys: The step's random keys, for any draws.
        """
        return Query.of(seeds)

    @abc.abstractmethod
    def loss(self, head: HeadType, z: Tensor, seeds: SeedsType, loss_weights: Tensor) -> Tensor:
        """Returns this worker's part of the batch's loss: the sum of the seeds' losses times `loss_weights`.

        Args:
            head: The model's head.
            z: The embeddings of the lists in the query's `ends`, concatenated in order.
            seeds: This worker's part of the batch, or the query's `seeds` if it has any.
            loss_weights: For each seed, one over the size of the global batch, or zero for padding.
        """

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        """Estimates the memory that its own part of a step takes, for a worker's `num_seeds` of a global batch."""
        return 0
