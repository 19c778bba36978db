"""The operand of a layer's one matrix multiplication: several inputs side by side, and a column of ones for the bias.

A store gathers features straight into the columns of such a matrix, so that the layer need not copy them together.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.runtime.memory import empty

_WIDTHS = "operand_widths"  # the attribute that marks a tensor as an operand
_ALIGNMENT = 8  # a GPU's fastest kernels need a row's length to be a multiple of this


def new_operand(count: int, widths: Sequence[int], device: torch.device) -> list[Tensor]:
    """Returns uninitialised matrices of `count` rows and the given `widths`, which `as_operand` joins for free."""
    total = sum(widths)
    operand = empty(count, (total // _ALIGNMENT + 1) * _ALIGNMENT, device=device)
    operand[:, total:] = 1
    setattr(operand, _WIDTHS, list(widths))
    bounds = itertools.accumulate(widths, initial=0)
    return [operand[:, start:stop] for start, stop in itertools.pairwise(bounds)]


def as_operand(parts: Sequence[Tensor]) -> Tensor:
    """Returns `parts` side by side, followed by at least one column of ones. No gradient may be needed for them."""
    if (operand := _operand_behind(parts)) is not None:
        return operand
    places = new_operand(len(parts[0]), [part.shape[1] for part in parts], parts[0].device)
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)
    assert places[0]._base is not None
    return places[0]._base


def _operand_behind(parts: Sequence[Tensor]) -> Tensor | None:
    """Returns the matrix of `new_operand` that `parts` are all the views of, in their order, if there is one."""
    base = parts[0]._base
    if base is None or getattr(base, _WIDTHS, None) != [part.shape[1] for part in parts]:
        return None
    column = 0
    for part in parts:
        if part._base is not base or len(part) != len(base) or part.storage_offset() != column:
            return None
        column += part.shape[1]
    return base
