"""The random keys of one step, all derived from the step's own key."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline import kernels


@dataclass(frozen=True)
class Keys:
    """Independent int64 keys, on the device. `sample`, `order` and `dropout` have one for each layer."""

    table: Tensor  # [1 + layers, 3]

    @classmethod
    def of(cls, step_key: Tensor, layers: int) -> "Keys":
        numbers = torch.arange(3 * (layers + 1), device=step_key.device)
        return cls(kernels.on(step_key.device).mix(step_key + numbers).view(-1, 3))

    walk = property(lambda self: self.table[0, 0])
    walk_length = property(lambda self: self.table[0, 1])
    negatives = property(lambda self: self.table[0, 2])
    sample = property(lambda self: self.table[1:, 0])
    order = property(lambda self: self.table[1:, 1])
    dropout = property(lambda self: self.table[1:, 2])
