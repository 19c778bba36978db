"""A Triton kernel on the stand-in is one launch, run by Triton's interpreter."""

import functools

from tests.gpu.standin.operators import launch, ledger, tensors


def install(interpreter):
    run = interpreter.InterpretedFunction.run

    def run_on_device(kernel, *args, **kwargs):
        given = tensors(args)
        if not any(tensor.is_cuda for tensor in given):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        # Our kernels write to their first argument, and to any that is fresh from `empty`.
        written = [
            t for t in given if t is given[0] or (t.is_cuda and not ledger(t).written and not ledger(t).captured)
        ]
        return launch(kernel.fn.__name__, functools.partial(run, kernel), args, kwargs, written)

    interpreter.InterpretedFunction.run = run_on_device
