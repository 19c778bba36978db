"""Settings of the process that make the command faster. The benchmarks give the same ones to our peers.

Only the command applies them, since it owns its process. The Python functions leave their caller's alone.
"""

import contextlib
import gc
import os
import re
import sys
from collections.abc import Iterator

from partitioning.io.machine import thread_settings


@contextlib.contextmanager
def tuned_process() -> Iterator[None]:
    """Enter this before importing torch or NumPy, which read their variables once, and leave it just before exiting."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or torch spends half of a wide step on page faults
    os.environ.update(thread_settings())
    # On AMD's Zen 4, NumPy's AVX-512 sort takes six times as long as its AVX2 one.
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as cpu:
        if re.search(r"AuthenticAMD\ncpu family\s+: 25\n", cpu.read(200)):
            os.environ.setdefault("NPY_DISABLE_CPU_FEATURES", "X86_V4 AVX512_SKX AVX512_ICL AVX512_SPR")
    gc.set_threshold(100_000)  # importing torch makes a million objects, and none of them is garbage
    try:
        yield
    finally:
        if "triton" not in sys.modules:  # which would report its objects as leaked
            gc.freeze()  # or the interpreter walks them all again on its way out
