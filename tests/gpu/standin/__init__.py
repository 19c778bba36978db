"""Two stand-in GPUs for a CPU build of torch: `device="cuda"` tensors whose memory and arithmetic are the host's.

They hold a program to CUDA's rules, and say nothing of speed or of a real kernel's rounding. They refuse:

- an operator on tensors of two devices, or a host tensor in an NCCL collective;
- a wait for the device while a CUDA graph is captured, and the replay of a graph whose inputs have been freed;
- memory that one stream reads, writes or reuses with no wait for another that uses it.

A process gets them by having `site/` on its PYTHONPATH, which Ray's workers inherit. `python -m tests.gpu` sets it.
"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "STANDIN_LIBRARY"


def active():
    return LIBRARY in os.environ


def environment():
    """Builds the C++ part if it has changed, and returns the variables that give a new process the stand-in."""
    from torch.utils import cpp_extension

    root = HERE.parents[2]
    (folder := root / "build" / "standin").mkdir(parents=True, exist_ok=True)
    (folder / "lock").unlink(missing_ok=True)  # torch would wait for ever on that of a build that was killed
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    library = cpp_extension.load(
        "standin", [str(HERE / "device.cpp")], build_directory=str(folder), is_python_module=False
    )
    paths = [str(HERE / "site"), str(root), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {LIBRARY: library, "PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "1"}
