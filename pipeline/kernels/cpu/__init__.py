"""The kernels of `plain`, compiled by numba for the CPU. `plain` says what each of them computes."""

from pipeline.kernels.cpu.aggregation import add_rows, coefficients, max_rows, own_and_sum, sum_rows
from pipeline.kernels.cpu.edge_messages import sum_listed_messages, sum_messages
from pipeline.kernels.cpu.full_graph import accumulate
from pipeline.kernels.cpu.normalization import normalize
from pipeline.kernels.cpu.optimizers import adagrad_rows
from pipeline.kernels.cpu.products import product_at, top_of_product
from pipeline.kernels.cpu.sampling import count_before, linked, pick, sample
from pipeline.kernels.cpu.sparse import densify, sparse_linear
from pipeline.kernels.plain import adamw, mix  # these gain from a kernel only on a GPU
