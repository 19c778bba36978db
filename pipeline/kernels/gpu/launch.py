"""How a matrix is divided among a Triton kernel's *programs*, each of which is one CUDA thread block.

The compile-time constants are WIDTH, the true width of a row, and ROWS by COLUMNS, the tile that one program holds.
Triton needs a tile's sides to be powers of two, so a kernel masks off the columns from WIDTH on.
"""

from collections.abc import Sequence
from typing import Any

import triton

MAX_FANOUT = 256  # a kernel keeps one node's whole sample in registers


def tile_constants(width: int) -> dict[str, Any]:
    """Returns the constants of a kernel whose programs each hold a few whole rows."""
    columns = triton.next_power_of_2(width)
    rows = min(max(1024 // columns, 1), 128)
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": rows}


def row_constants(width: int) -> dict[str, Any]:
    """Returns the constants of a kernel whose programs each sum up to 128 columns of one node's neighbours."""
    columns = min(triton.next_power_of_2(width), 128)
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": 32}


def launch_over_rows(kernel: Any, shape: Sequence[int], *arguments: Any, **flags: bool) -> None:
    """Launches a kernel that takes `tile_constants` over a matrix of `shape`. The row count is its last argument."""
    num_rows, width = shape
    if not num_rows:
        return
    constants = tile_constants(width)
    grid = (triton.cdiv(num_rows, constants["ROWS"]),)
    kernel[grid](*arguments, num_rows, **flags, **constants)
