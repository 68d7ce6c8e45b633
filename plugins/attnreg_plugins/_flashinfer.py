"""What the plugins on FlashInfer share: their common limits, and whether the library can run."""

import importlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from attnreg import Config

DISTRIBUTION = "flashinfer-python"
LEAST_VERSION = "0.7.8"
INSTALL = f'pip install -U "{DISTRIBUTION}>={LEAST_VERSION}"'
# TRTLLM-gen cannot be asked for its need. This is the size that FlashInfer advises for scratch.
GEN_WORKSPACE_BYTES = 128 * 2**20


def has_trtllm_gen(config: Config) -> bool:
    """Whether the device is one of those that NVIDIA builds the TRTLLM-gen kernels for."""
    return config.device.capability in (100, 103, 107)


def library_limits(config: Config) -> Iterator[str]:
    if config.device.capability < 80:
        yield f"needs compute capability 80 or above, not {config.device.capability}"
    yield from one_of("dtype", config.dtype, ("float16", "bfloat16"))


def one_of(what: str, value: object, allowed: Collection[object]) -> Iterator[str]:
    """A reason to refuse, unless `value` is allowed."""
    if value not in allowed:
        yield f"{what} must be {' or '.join(map(str, allowed))}, not {value}"


def why_unavailable(*, needs_cubins: bool) -> str | None:
    """What is missing on this machine, and what would mend it. Nothing is downloaded."""
    try:
        library = importlib.import_module("flashinfer")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "flashinfer":
            return f"FlashInfer is not installed; run {INSTALL}"
        return f"FlashInfer fails to import ({type(error).__name__}: {error}); run {INSTALL}"
    if Version(library.__version__).release < Version(LEAST_VERSION).release:
        return f"FlashInfer {library.__version__} is older than {LEAST_VERSION}; run {INSTALL}"
    if not (library.jit.env.has_flashinfer_jit_cache() or _has_compiler(library)):
        return "FlashInfer finds no nvcc; install the CUDA toolkit, or flashinfer-jit-cache"
    if needs_cubins and not _has_cubins(library):
        return "the TRTLLM-gen kernels are not on this machine; run flashinfer download-cubin"
    return None


def _has_compiler(library: Any) -> bool:
    try:
        return Path(library.jit.cpp_ext.get_cuda_path(), "bin", "nvcc").exists()
    except RuntimeError:
        return False


def _has_cubins(library: Any) -> bool:
    folder = importlib.import_module("flashinfer.artifacts").ArtifactPath.TRTLLM_GEN_FMHA
    return Path(library.jit.env.FLASHINFER_CUBIN_DIR, folder, "checksums.txt").exists()
