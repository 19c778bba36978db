"""The step on a GPU, captured or not, against the CPU's."""

import dataclasses
import functools
import itertools
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu as benchmark
from benchmarks.generated import Generated
from benchmarks.reddit_shape import RedditShape
from partitioning.formats.types import EDGE_TYPE
from pipeline.runtime.block import Block
from pipeline.sampling.samplers import DglSampler, KeyedSampler
from pipeline.training.runners import CudaGraphRunner
from pipeline.training.step import train_on
from tests.gpu import standin
from tests.gpu.steps import BATCHES, assert_same_steps, local_batch, new_step, take_steps
from tests.graphs import ROOT
from tests.worker_group import on_worker_group

CASES = [
    {},
    {"aggregator": "gcn", "warmup_steps": 3},
    {"loss": "softmax"},
    {"loss": "paper", "host": "features"},
    {"loss": "softmax", "host": "edges and features"},
]


def on_each(workers, function, *arguments):
    if workers == 1:
        return [function(*arguments)]
    with on_worker_group(workers, gpus=True) as group:
        return group.run(functools.partial(function, *arguments))


def as_on_the_cpu(case):
    assert_same_steps(new_step("cuda", capture=True, **case), new_step("cpu", **case))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_captured_step_gives_the_cpus_loss_and_gradients(case, workers):
    """With short batches, and so uneven and empty shares."""
    on_each(workers, as_on_the_cpu, case)


def test_it_does_so_with_tritons_own_kernels(triton_kernels):
    as_on_the_cpu({"fanouts": "3"} if standin.active() else {"loss": "softmax"})


@pytest.mark.parametrize("loss", [None, "softmax"])
def test_dgls_sampler_feeds_the_captured_step(dgl_build, loss):
    """The reference computes eagerly on the CPU, from the very samples that the captured step was given."""
    samples = []

    class Recording(DglSampler):
        def for_walks(self):
            return self

        def __call__(self, *arguments):
            block = super().__call__(*arguments)
            samples.append(Block(block.index.cpu().clone(), block.counts.cpu().clone()))
            return block

    class Repeating(KeyedSampler):
        def __call__(self, *_):
            return samples.pop(0)

    ours = take_steps(new_step("cuda", capture=True, loss=loss, sampler=Recording, host="" if dgl_build else "edges"))
    reference = new_step("cpu", loss=loss, sampler=Repeating)
    loader = dataclasses.replace(reference.loader, padded_size=32)
    for key, batch in enumerate(BATCHES):
        train_on(reference.optimizer, reference.task, loader.load(local_batch(reference, batch, key)))
    assert not samples
    torch.testing.assert_close(ours, (reference.optimizer.loss_sum, reference.optimizer.gradient), rtol=1e-3, atol=1e-4)


def test_sampling_with_dgl_never_waits_for_the_step_just_launched(stand_in, dgl_build):
    from tests.gpu.standin import streams

    step = new_step("cuda", capture=True, sampler=DglSampler, host="" if dgl_build else "edges")
    batch = local_batch(step, BATCHES[0], 0)
    main = torch.cuda.current_stream()
    for key in range(4):
        before = main.clock.get(main.name, 0)  # the step before this one
        step(batch._replace(key=key))
        assert key == 0 or streams._host[main.name] < before


def epoch_with_dgl(loss, steps):
    """The step, and 70 batches of the same seeds."""
    step = new_step("cuda", capture=True, loss=loss, sampler=DglSampler, fanouts="3,2")
    batch = local_batch(step, BATCHES[0], 0)
    return step, step.run_steps([batch._replace(key=key) for key in range(70)], steps)


@pytest.mark.parametrize("loss", [None, "softmax"])
def test_dgls_sampler_makes_the_host_wait_less_than_once_a_step(stand_in, dgl_build, monkeypatch, loss):
    from tests.gpu.standin import dgl_cuda, operators

    if not dgl_build:
        pytest.skip("DGL samples on the CPU")
    _, taken = epoch_with_dgl(loss, range(64))
    list(itertools.islice(taken, 32))
    waits, wait = [], operators.host_waits
    for module in (dgl_cuda, operators):
        monkeypatch.setattr(module, "host_waits", lambda *given: (waits.append(given[1]), wait(*given)))
    list(taken)
    assert 0 < len(waits) < 32


def test_batches_sampled_together_differ_and_a_resumed_epoch_takes_the_same(dgl_build, monkeypatch):
    if not dgl_build:
        pytest.skip("DGL samples on the CPU")
    samples, fill = [], CudaGraphRunner._into_buffers

    def recording(runner, batch):
        samples.append(batch.blocks[0][EDGE_TYPE].index.cpu().tolist())
        fill(runner, batch)

    monkeypatch.setattr(CudaGraphRunner, "_into_buffers", recording)
    list(epoch_with_dgl(None, range(36))[1])
    list(epoch_with_dgl(None, range(30, 36))[1])
    assert samples[36:] == samples[30:36]
    assert len(set(map(str, samples[:36]))) == 36


def steps_without_a_wait(loss):
    step = new_step("cuda", capture=True, loss=loss)
    step(batch := local_batch(step, BATCHES[0], 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with benchmark.HostOperations() as operations:
            step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return operations.count


@pytest.mark.parametrize("loss", [None, "softmax"])
def test_a_captured_step_neither_waits_nor_launches_its_operations_one_by_one(loss, workers):
    spare = 2 if standin.active() else 0  # for the two that torch 2.4 launches at every replay
    assert max(on_each(workers, steps_without_a_wait, loss)) <= benchmark.MOST_HOST_OPERATIONS - spare


def test_the_default_step_is_under_80_operations(stand_in, triton_kernels):
    step = new_step("cuda", capture=True, bfloat16=True, dropout=0, fanouts="2,1")
    step(local_batch(step, BATCHES[0], 0))
    (replay,) = step._run._recording._pieces
    names = [name for name, _ in replay.__self__.launches]
    assert {"sample_kernel", "sum_rows_kernel", "normalize_kernel", "adamw_kernel"} < set(names)
    assert len(names) < 80


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "pool", "meanpool", "lstm", "attention"])
def test_bfloat16_stays_close_to_float32(aggregator):
    steps = [new_step("cuda", aggregator=aggregator, loss="softmax", bfloat16=each) for each in (True, False)]
    for step in steps:
        step(local_batch(step, torch.arange(100), 0))
    narrow, wide = (step.optimizer for step in steps)
    assert abs(narrow.loss_sum / wide.loss_sum - 1) < 0.01
    assert not torch.equal(narrow.gradient, wide.gradient)
    assert torch.cosine_similarity(narrow.gradient, wide.gradient, 0) > 0.95


def test_the_benchmarks_capture_check_fails_a_step_that_is_not_captured():
    graph = Generated.of(RedditShape.generate(torch.device("cuda", 0), 0.002))
    assert (
        benchmark.host_operations(graph, benchmark.new_step(graph, capture=False)) > 3 * benchmark.MOST_HOST_OPERATIONS
    )


def test_the_benchmark_runs_small_without_what_a_bare_gpu_machine_lacks():
    absent = ["ray", "dgl", "pydantic", "duckdb", "click", "rich", "sklearn", "safetensors", "yaml"]
    absent += [] if standin.active() else ["numba"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.gpu import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "--scale", "0.003", "--epochs", "2"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "operations that the host still launches" in result.stdout
    assert "train: steps" in result.stdout
