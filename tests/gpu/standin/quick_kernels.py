"""Triton's interpreter takes a minute for a step on a real graph. So the CPU's kernels run instead, one launch each.

tests/gpu/test_kernels.py holds the two equal. A test that sets `interpret` gets the Triton kernels themselves.
"""

import importlib

from tests.gpu.standin.operators import launch

interpret = False


def install(kernels):
    call = kernels.Triton._call

    def quickly(self, name, *arguments):
        if interpret or name == "sum_messages":  # which is plain torch on a GPU too
            return call(self, name, *arguments)
        function = getattr(importlib.import_module("pipeline.kernels.cpu"), name)
        if name == "normalize":  # which autograd must see
            return function(*arguments)
        return launch(
            name, function, arguments, written=[arguments[0], arguments[3].cursor] if name == "accumulate" else []
        )

    kernels.Triton._call = quickly
