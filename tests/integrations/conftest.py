import gc

import pytest
import torch


@pytest.fixture
def quick():
    """Threads only slow tiny models down. And each `train` collects garbage, among all that was ever imported."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    torch.set_num_threads(threads)
    gc.unfreeze()
