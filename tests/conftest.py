import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"  # and so for the processes that tests start


def pytest_collection_finish():
    """What is imported by now stays, so the garbage collector need not go through it again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("triton"):
            from tests.support.interpreter import interpreting_with_kept_types, launch

            patch.setattr(launch, "_interpreting", interpreting_with_kept_types)
        yield


@pytest.fixture(scope="module", autouse=True)
def hide_the_gpu(request):
    """Most tests expect the CPU to be detected. The manual's samples run on whatever there is."""
    uses_the_gpu = request.path.parent.name == "gpu" or request.path.name == "test_docs.py"
    real = torch.accelerator.current_accelerator
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not uses_the_gpu:
            patch.setattr(
                torch.accelerator,
                "current_accelerator",
                lambda check_available=False: None if check_available else real(),
            )
        yield
