"""The kernels of `plain` in Triton, for CUDA. `plain` says what each of them computes.

Offsets are 64-bit. No sum uses atomics, so results are repeatable. A kernel launch costs a GPU more than a small
operation does, so a step's chains of small operations are fused here too.
"""

from pipeline.kernels.gpu.aggregation import coefficients, sum_rows
from pipeline.kernels.gpu.full_graph import accumulate
from pipeline.kernels.gpu.normalization import normalize
from pipeline.kernels.gpu.optimizers import adagrad_rows, adamw
from pipeline.kernels.gpu.sampling import count_before, linked, mix, sample

# Plain torch is fast enough for these on a GPU. That includes multiplying the zeros of sparse features.
from pipeline.kernels.plain import (
    add_rows,
    densify,
    max_rows,
    own_and_sum,
    pick,
    sparse_linear,
    sum_listed_messages,
    sum_messages,
)
