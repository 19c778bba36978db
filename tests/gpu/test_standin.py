"""The stand-in catches what it claims to, in the product's own step. Each test plants one fault."""

import pytest
import torch

from partitioning.io.errors import SagepipeError
from pipeline.heads.classes import ClassHead
from pipeline.nn.graphsage import GraphSAGE
from pipeline.runtime.device import to_host_later
from tests.gpu.steps import new_step, take_steps

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.mark.parametrize("capture", [False, True])
def test_a_cpu_tensor_in_the_step(monkeypatch, capture):
    loss = ClassHead.loss
    monkeypatch.setattr(ClassHead, "loss", lambda head, outputs, labels: loss(head, outputs * torch.ones(3), labels))
    step = new_step("cuda", capture)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        take_steps(step)


def test_tensors_of_two_gpus():
    with pytest.raises(RuntimeError, match=r"same device.*cuda:0.*cuda:1"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


@pytest.mark.parametrize(
    "wait", [lambda h: h.sum().item(), lambda h: h[h > 0], torch.Tensor.cpu, lambda h: h + torch.ones(1).cuda()]
)
def test_a_wait_for_the_host_during_capture(monkeypatch, wait):
    update = GraphSAGE.update

    def wait_and_update(self, depth, node_type, terms, *rest, **named):
        wait(terms[0])
        return update(self, depth, node_type, terms, *rest, **named)

    monkeypatch.setattr(GraphSAGE, "update", wait_and_update)
    take_steps(new_step("cuda"))
    with pytest.raises(SagepipeError, match=r"--no-cuda-graph.*not permitted when stream is capturing"):
        take_steps(new_step("cuda", capture=True))


@pytest.mark.parametrize(
    ("wait", "capture", "fault"),
    [
        ("wait_stream", True, "uses memory that another stream writes"),
        ("wait_stream", False, "uses memory that another stream writes"),
        ("wait_event", True, "writes memory that another stream reads"),
        ("wait_event", False, "may reuse freed memory"),
    ],
)
def test_a_missing_stream_wait(monkeypatch, wait, capture, fault):
    step = new_step("cuda", capture, host="edges" * capture)  # or a captured step needs no second stream
    take_steps(step)
    monkeypatch.setattr(torch.cuda.Stream, wait, lambda *_: None)
    with pytest.raises(RuntimeError, match=fault):
        take_steps(step)


def test_a_copy_to_the_host_that_does_not_wait(monkeypatch):
    assert to_host_later(torch.ones(3, device="cuda"))().tolist() == [1, 1, 1]
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *_: None)
    with pytest.raises(RuntimeError, match="another stream writes"):
        to_host_later(torch.ones(3, device="cuda"))()


def test_a_graph_runs_only_when_replayed_and_with_the_values_that_it_was_captured_with():
    total, factor, graph = torch.ones(2, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = total.mul_(factor) + 1
    assert total.tolist() == [1, 1]
    factor.fill_(5)
    graph.replay()
    graph.replay()
    assert (total.tolist(), out.tolist()) == ([4, 4], [5, 5])
    del total
    with pytest.raises(RuntimeError, match="freed since its capture"):
        graph.replay()
