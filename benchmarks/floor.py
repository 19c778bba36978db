"""python -m benchmarks.floor FEATURES

The least time that a default training step could take on this CPU, whoever wrote it. Prints its parts as JSON.

They are the first layer's two matrix multiplications, into outputs that exist already, and reading as many bytes as the
outer hop's float16 rows have, in order. Sampling, the second layer and the optimiser count as free.
"""

import json
import sys
import time
from collections.abc import Callable

import torch

from partitioning.io.machine import cores

BATCH_SIZE, FANOUTS, WIDTH = 512, (25, 10), 256
_TURNS = 30


def median_seconds(action: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_TURNS):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return sorted(seconds)[_TURNS // 2]


def multiplication_seconds(rows: int, features: int, dtype: torch.dtype) -> float:
    """Times the output and the weights' gradient. The input has each node's own row beside its neighbours' mean."""
    inputs = torch.randn(rows, 2 * features).to(dtype)
    weight = torch.randn(2 * features, WIDTH).to(dtype)
    output = torch.empty(rows, WIDTH, dtype=dtype)
    grad_weight = torch.empty_like(weight)

    def forward_and_backward() -> None:
        torch.mm(inputs, weight, out=output)
        torch.mm(inputs.T, output, out=grad_weight)

    return median_seconds(forward_and_backward)


def streaming_seconds(size: int) -> float:
    table = torch.ones(size // 4)
    return median_seconds(table.sum)


def main(features: int) -> None:
    torch.set_num_threads(cores())
    rows = BATCH_SIZE * (1 + FANOUTS[1])
    dtypes = [torch.float32, torch.bfloat16] if torch.cpu._is_avx512_bf16_supported() else [torch.float32]
    multiplications = min(multiplication_seconds(rows, features, dtype) for dtype in dtypes)
    streaming = streaming_seconds(rows * FANOUTS[0] * features * torch.float16.itemsize)
    print(json.dumps({"multiplication_seconds": multiplications, "streaming_seconds": streaming}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
