"""What follows each layer under --architecture residual, as in the baselines of Platonov et al. 2023."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.kernels import dense
from pipeline.nn.linear import linear
from pipeline.runtime.sparse import Rows


class ResidualBlock(nn.Module):
    """h'(v) = LayerNorm(h(v) + W dropout(GELU(what the layers give v)))

    In the first block h(v) is a linear map of the inputs. The norm comes last, so that the first layer aggregates the
    inputs themselves, which a store can average without copying them.
    """

    def __init__(self, in_feats: int | None, dim: int) -> None:
        """`in_feats` is the width of the inputs, and None for any block but the first."""
        super().__init__()
        self.fc_input = None if in_feats is None else nn.Linear(in_feats, dim)
        self.fc_out = nn.Linear(dim, dim)
        self.norm = nn.LayerNorm(dim)

    def forward(self, h_dst: Rows, aggregated: Tensor, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        own = linear(h_dst, self.fc_input.weight, self.fc_input.bias) if self.fc_input else dense(h_dst)
        hidden = F.gelu(aggregated)
        if dropout:
            hidden = dropout(hidden)
        out: Tensor = self.norm(own + linear(hidden, self.fc_out.weight, self.fc_out.bias))
        return out
