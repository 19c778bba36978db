"""The scaled features of a run of nodes, read for a device that they may not be on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.device import to_device


@dataclass(frozen=True)
class FeatureTable:
    rows: Tensor  # float16 or float32
    device: torch.device

    def sum(self, index: Tensor, shares: Tensor) -> Tensor:
        """[N, W] in float32. In host memory the sum is taken there, so that only its result is copied."""
        home = self.rows.device
        return to_device(kernels.on(home).sum_rows(self.rows, index.to(home), shares.to(home)), self.device)

    def gather(self, index: Tensor) -> Tensor:
        return self.sum(index[:, None], torch.ones(len(index), 1, device=self.rows.device))
