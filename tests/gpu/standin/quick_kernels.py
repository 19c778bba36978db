"""Triton's interpreter takes a minute for a step on a real graph. So the CPU's kernels run instead, one launch each.

tests/gpu/test_kernels.py holds the two equal. A test that sets `interpret` gets the Triton kernels themselves.
"""

import importlib

from tests.gpu.standin.operators import launch

interpret = False
for_gpu = None  # the function that this has replaced

# What each kernel writes to, among its arguments. Those that are not here are plain torch on a GPU too.
_WRITTEN = {
    "accumulate": lambda out, _table, _first, edges, _reduction: [out, edges.cursor],
    "adagrad_rows": lambda table, squares, *_: [table, squares],
    "adamw": lambda state, *_: [state.weights, state.exp_avg, state.exp_avg_sq, state.steps],
    "sum_rows": lambda _table, _index, _coefficients, *out: list(out),
    **dict.fromkeys(["mix", "sample", "count_before", "linked", "coefficients"], lambda *_: []),
}


class QuickKernels:
    def __getattr__(self, name):
        module = "gpu" if interpret else "cpu" if name in _WRITTEN else "plain"
        function = getattr(importlib.import_module(f"pipeline.kernels.{module}"), name)
        if module != "cpu":
            return function
        return lambda *arguments: launch(name, function, arguments, written=_WRITTEN[name](*arguments))


def install(kernels):
    global for_gpu
    for_gpu, kernels._for_gpu = kernels._for_gpu, lambda _device: QuickKernels()
