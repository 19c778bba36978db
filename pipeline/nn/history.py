"""What a node learns from its history: a small network whose output is one more term of the last layer."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


class HistoryLayer(nn.Module):
    """term(v) = W_out dropout(gelu(W_hidden x(v) + b)) + W_skip x(v), where x(v) is the node's encoded history.

    The linear part lets a forecast follow a customer's own level, also beyond those that training has seen.
    """

    def __init__(self, in_feats: int, dim: int) -> None:
        super().__init__()
        self.fc_hidden = nn.Linear(in_feats, dim)
        self.fc_out = nn.Linear(dim, dim)
        self.fc_skip = nn.Linear(in_feats, dim, bias=False)

    def forward(self, history: Tensor, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        hidden = F.gelu(self.fc_hidden(history))
        if dropout:
            hidden = dropout(hidden)
        term: Tensor = self.fc_out(hidden) + self.fc_skip(history)
        return term
