"""python -m tests.gpu [PYTEST'S ARGUMENTS]

Runs the CUDA tests: on this machine's GPUs, or if it has none on the stand-in.
"""

import os
import sys
from pathlib import Path

import torch

from tests.gpu import standin

real = torch.cuda.is_available()
print("CUDA tests, on", torch.cuda.get_device_name() if real else "the stand-in device: there is no GPU.", flush=True)
paths = [] if any(word.startswith("tests/") for word in sys.argv[1:]) else [str(Path(__file__).parent)]
command = [sys.executable, "-m", "pytest", *paths, *sys.argv[1:]]
os.execve(sys.executable, command, os.environ | ({} if real else standin.environment()))
