"""The largest values of each row of a wide matrix."""

import torch
from torch import Tensor

_GROUP_SIZE = 16


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Like `scores.topk(k)` on a matrix, but faster on a CPU. If a row has fewer than `k` values, it returns them all.

    On a CPU, `topk` takes ten times as long for a value as `amax` does. So the columns are put into groups, and only
    the `k` groups with the largest maxima are searched, since no other group can hold one of the top `k`.
    """
    num_rows, num_columns = scores.shape
    k = min(k, num_columns)
    num_groups = num_columns // _GROUP_SIZE
    if not scores.is_cpu or num_groups < 4 * k or not k:
        return scores.topk(k)

    # Group g has the columns g, g + num_groups, g + 2 * num_groups and so on. Any columns left over are searched too.
    num_grouped = num_groups * _GROUP_SIZE
    group_maxima = scores[:, :num_grouped].unflatten(1, (_GROUP_SIZE, num_groups)).amax(1)
    best_groups = group_maxima.topk(k, sorted=False).indices
    best_columns = (best_groups[:, :, None] + num_groups * torch.arange(_GROUP_SIZE)).flatten(1)
    leftover_columns = torch.arange(num_grouped, num_columns).expand(num_rows, -1)
    columns = torch.cat([best_columns, leftover_columns], 1)
    values, positions = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, positions)
