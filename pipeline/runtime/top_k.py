"""The largest values of each row of a wide matrix."""

import torch
from torch import Tensor

_GROUP = 32


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's `k` largest values, or all if it has fewer, in falling order, and their columns.

    On a CPU, `topk` takes ten times as long for a value as `amax` does. So only the `k` groups of columns that have the
    largest maxima are searched, since no other group can hold one of the top `k`.
    """
    groups, k = scores.shape[1] // _GROUP, min(k, scores.shape[1])
    if not scores.is_cpu or groups < 4 * k or not k:
        return scores.topk(k)
    best = scores[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).topk(k, sorted=False).indices
    rest = torch.arange(groups * _GROUP, scores.shape[1]).expand(len(scores), -1)
    columns = torch.cat([(best[:, :, None] + groups * torch.arange(_GROUP)).flatten(1), rest], 1)
    values, places = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, places)
