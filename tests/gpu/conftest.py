import pytest
import torch

from tests.gpu import standin


@pytest.fixture(autouse=True)
def settled():
    """A test that ends in a fault leaves streams that nothing has waited for."""
    torch.cuda.synchronize()


@pytest.fixture
def stand_in():
    if not standin.active():
        pytest.skip("only the stand-in can tell")


@pytest.fixture
def triton_kernels(monkeypatch):
    """Triton's own kernels, also on the stand-in."""
    if standin.active():
        monkeypatch.setattr("tests.gpu.standin.quick_kernels.interpret", True)


@pytest.fixture(params=[1, 2], ids=["one worker", "two workers"])
def workers(request):
    if torch.cuda.device_count() < request.param:
        pytest.skip("it needs two GPUs")
    return request.param


@pytest.fixture(params=["DGL for CUDA", "DGL for CPUs"])
def dgl_build(request, monkeypatch):
    """Whether DGL can use the GPU. The stand-in acts as either build, and a real machine has the one that it has."""
    from pipeline.sampling.samplers import dgl_obstacle

    if obstacle := dgl_obstacle(torch.device("cpu")):
        pytest.skip(obstacle)
    has_cuda = request.param == "DGL for CUDA"
    if standin.active() and has_cuda:
        monkeypatch.setenv("STANDIN_DGL_HAS_CUDA", "1")
    dgl_obstacle.cache_clear()
    if has_cuda == bool(dgl_obstacle(torch.device("cuda", 0))):
        pytest.skip(f"this is not {request.param}")
    yield has_cuda
    dgl_obstacle.cache_clear()
