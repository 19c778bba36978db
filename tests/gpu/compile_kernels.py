"""Compiles the Triton kernels ahead of time, with no GPU. It needs a process in which Triton does not interpret."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pipeline.kernels.gpu import aggregation, full_graph, normalization, optimizers, sampling
from pipeline.kernels.gpu.launch import row_constants, tile_constants

FOLD = "*fp32 *i64 *i64 *i64 *fp32 i32 *i32 *fp32"
SAMPLE = "*i64 *i64 {0} *i64 *i64 i32 *i64 *i32 i64 i32"
VARIANTS = [
    (sampling.mix_kernel, "*i64 *i64 i32", {"VALUES": 1024}),
    (sampling.sample_kernel, SAMPLE.format("None"), tile_constants(25) | {"POSITIONS": False}),
    (sampling.sample_kernel, SAMPLE.format("*i64"), tile_constants(1) | {"POSITIONS": True}),
    (sampling.count_before_kernel, "*i64 *i64 *i64 *fp64 *fp64 i32", {"NODES": 128}),
    (sampling.linked_kernel, "*i8 *i64 *i64 *i64 *i32 i32", {"COLUMNS": 256}),
    (aggregation.coefficients_kernel, "*fp32 *i64 None i32", tile_constants(25) | {"WEIGHTED": False}),
    (aggregation.coefficients_kernel, "*fp32 *i64 *fp32 i32", tile_constants(1) | {"WEIGHTED": True}),
    (normalization.normalize_kernel, "*fp32 *bf16 None i32", tile_constants(256) | {"RELU": True, "BACKWARD": False}),
    (normalization.normalize_kernel, "*bf16 *bf16 *fp32 i32", tile_constants(256) | {"RELU": True, "BACKWARD": True}),
    (aggregation.sum_rows_kernel, "*fp32 *fp16 *i64 *fp32", row_constants(602) | {"STRIDE": 1208, "FANOUT": 25}),
    (aggregation.sum_rows_kernel, "*fp32 *fp32 *i64 *fp32", row_constants(1) | {"STRIDE": 1, "FANOUT": 1, "ROWS": 1}),
    (optimizers.adamw_kernel, "*fp32 " * 5 + "fp32 fp32 i32", {"SCHEDULED": False, "VALUES": 1024}),
    (optimizers.adamw_kernel, "*fp32 " * 6 + "fp32 i32", {"SCHEDULED": True, "VALUES": 1024}),
    (optimizers.adagrad_kernel, "*fp32 *fp32 *i32 *i64 *fp32 *fp32 fp32 i32", tile_constants(100)),
    *(
        (full_graph.fold_kernel, FOLD, row_constants(width) | {"WEIGHTED": weighted, "LARGEST": largest})
        for width, weighted, largest in [(256, False, False), (7, True, False), (602, False, True)]
    ),
]

for kernel, types, constants in VARIANTS:
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    absent = [name for name, kind in signature.items() if kind == "None"]
    signature, constants = signature | dict.fromkeys(absent, "constexpr"), constants | dict.fromkeys(absent)
    for sm in (80, 90):
        assert triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", sm, 32)).asm["cubin"]
        print(f"{kernel.__name__} sm_{sm}")
