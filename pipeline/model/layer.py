"""What an aggregator provides.

Shapes: N nodes that the layer computes, S rows of its input (the N first), I and O the widths in and out.
"""

from torch import Tensor, nn

from pipeline.inference.sweep import Rows, Sweep
from pipeline.sampling.block import Block
from pipeline.settings import TrainSettings


class Layer(nn.Module):
    """One step of the paper's Algorithm 1, before the non-linearity, in two forms that agree."""

    takes_weights = False  # of the edges
    reads_in_order = False  # so its samples are shuffled
    may_draw = False  # from torch's own random generator, which each step must then seed

    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, settings.dim
        self.working_width = 2 * self.outputs  # of the tables that `infer` makes

    @property
    def tensors(self) -> nn.Module:
        """The module whose parameters and buffers are trained and saved, under their names in it."""
        return self

    def forward(self, h: Tensor, block: Block) -> Tensor:
        """[S, I] to [N, O], over sampled neighbours."""
        raise NotImplementedError

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        """The same for all of a worker's nodes, over all their neighbours."""
        raise NotImplementedError


class AveragingLayer(Layer):
    """A layer that sees its neighbours only through their mean, which a store can take without copying them."""

    takes_weights = True

    def combine(self, own: Tensor, mean: Tensor, counts: Tensor) -> Tensor:
        """[N, I], [N, I] and the number of neighbours to [N, O]."""
        raise NotImplementedError

    def forward(self, h: Tensor, block: Block) -> Tensor:
        return self.combine(h[: len(block)], block.sum(h, block.shares()), block.counts)
