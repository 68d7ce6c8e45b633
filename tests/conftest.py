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


@pytest.fixture(scope="module", autouse=True)
def hide_the_gpu(request):
    """Tests outside tests/gpu expect the CPU to be detected, on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "gpu" and torch.cuda.is_available():
            patch.setattr(torch.accelerator, "current_accelerator", lambda *args, **kwargs: None)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
