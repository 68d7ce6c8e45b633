import gc

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def gives_memory_back(needs_gpu):
    """Other workers share the GPU."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()
