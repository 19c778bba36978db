"""DGL's sampler in new processes, whose threads start in any order."""

import subprocess
import sys

import pytest

from tests.graphs import ROOT

SAMPLE_IN_FORKS = """
import os

import sagepipe, torch
from pipeline.sampling.dgl_import import import_dgl
from pipeline.sampling.samplers import DglSampler
from pipeline.stores.adjacency import Adjacency

import_dgl()
for _ in range(12):
    if not os.fork():
        torch.set_num_threads(4)
        sampler = DglSampler(Adjacency(0, 100 * torch.arange(101), torch.arange(10_000).int() % 100))
        print(sampler(torch.arange(100), 3, torch.tensor(1)).index.tolist(), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_a_key_gives_the_same_sample_in_every_process():
    result = subprocess.run([sys.executable, "-c", SAMPLE_IN_FORKS], cwd=ROOT, capture_output=True, text=True)
    samples = result.stdout.splitlines()
    assert len(samples) == 12 and len(set(samples)) == 1, result.stderr
