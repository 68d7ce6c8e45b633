import pytest

from attnreg._metadata import builder
from tests.support.plugins import IF_INTERPRETED


@pytest.fixture(params=["torch", pytest.param("fused", marks=IF_INTERPRETED)])
def derivation(request, monkeypatch):
    """Runs a test on plain torch, and on the CUDA kernels in Triton's interpreter."""
    if request.param == "fused":
        import attnreg
        from attnreg._metadata import fused
        from attnreg_backends.triton.launch import interpret

        def run(kernel, grid, arguments):
            attnreg.opaque(interpret, kernel, grid, *arguments)

        monkeypatch.setattr(fused, "_LEAST_PROGRAMS", 10)
        monkeypatch.setattr(fused.receive, "PROGRAMS", 2)
        monkeypatch.setattr(fused.FusedDerivation, "launch", staticmethod(run))
        monkeypatch.setattr(builder, "_derivation", lambda *_: fused.FusedDerivation)
    return request.param
