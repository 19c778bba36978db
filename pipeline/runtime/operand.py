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


def new_operand(num_rows: int, widths: Sequence[int], device: torch.device) -> list[Tensor]:
    """Returns uninitialised matrices of the given `widths`, which `as_operand` joins without a copy.

    They are views of one wider matrix, whose remaining columns are ones.
    """
    total_width = sum(widths)
    padded_width = (total_width // _ALIGNMENT + 1) * _ALIGNMENT
    operand = empty(num_rows, padded_width, device=device)
    operand[:, total_width:] = 1
    setattr(operand, _WIDTHS, list(widths))
    boundaries = itertools.accumulate(widths, initial=0)
    return [operand[:, start:stop] for start, stop in itertools.pairwise(boundaries)]


def as_operand(parts: Sequence[Tensor]) -> Tensor:
    """Returns `parts` side by side, followed by at least one column of ones. They must not need a gradient."""
    operand = _operand_behind(parts)
    if operand is not None:
        return operand
    views = new_operand(len(parts[0]), [part.shape[1] for part in parts], parts[0].device)
    for view, part in zip(views, parts, strict=True):
        view.copy_(part)
    operand = views[0]._base
    assert operand is not None
    return operand


def _operand_behind(parts: Sequence[Tensor]) -> Tensor | None:
    """If `parts` are exactly what one call of `new_operand` returned, returns the matrix that they are views of."""
    base = parts[0]._base
    if base is None or getattr(base, _WIDTHS, None) != [part.shape[1] for part in parts]:
        return None
    column = 0
    for part in parts:
        if part._base is not base or len(part) != len(base) or part.storage_offset() != column:
            return None
        column += part.shape[1]
    return base
