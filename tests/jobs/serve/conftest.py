import pytest
import torch

from tests.jobs.nightly.conftest import lake, quick_nights, trained  # noqa: F401


@pytest.fixture(autouse=True)
def own_threads():
    """A server's threads each set torch's number of threads, which new threads of later tests would inherit."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
