"""What the plugins on FlashInfer share: their common limits, and whether the library can run."""

import importlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from attnreg import TESTED_VERSIONS, Config

DISTRIBUTION = "flashinfer-python"
NO_WINDOWS_ON_TREES = "its window follows a draft's place and not its depth, so it takes no trees"
LEAST_VERSION, _ = TESTED_VERSIONS[DISTRIBUTION]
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
    if (reason := _why_no_builds(library.jit)) and not _has_prebuilt(library.jit.env):
        if library.jit.env.has_flashinfer_jit_cache():
            reason += ". The installed flashinfer-jit-cache is for another version or GPU"
        return f"{reason}; or get prebuilt kernels with flashinfer download-kernels"
    if needs_cubins and (reason := _why_no_cubins(library.jit)):
        return f"{reason}; run flashinfer download-cubin"
    return None


def _why_no_builds(jit: Any) -> str | None:
    try:
        nvcc = os.environ.get("FLASHINFER_NVCC") or f"{jit.cpp_ext.get_cuda_path()}/bin/nvcc"
    except RuntimeError:
        nvcc = None
    if not (nvcc and shutil.which(nvcc)):
        return "FlashInfer finds no nvcc: install the CUDA toolkit"
    if not shutil.which("ninja"):
        return "FlashInfer finds no ninja on PATH: activate the environment that it is installed in"
    return None


def _has_prebuilt(env: Any) -> bool:
    """FlashInfer lists only packages of its own version, and finds only this GPU's modules."""
    modules = (name for provider in env.FLASHINFER_AOT_PROVIDERS for name in provider.modules)
    return any(map(env.get_aot_artifacts, modules))


def _why_no_cubins(jit: Any) -> str | None:
    """The index is fetched first, and any file that is still missing when a step needs it."""
    artifacts = importlib.import_module("flashinfer.artifacts")
    folder = Path(jit.env.FLASHINFER_CUBIN_DIR, artifacts.ArtifactPath.TRTLLM_GEN_FMHA)
    digest = artifacts.CheckSumHash.TRTLLM_GEN_FMHA
    if not (index := jit.cubin_loader.load_cubin(str(folder / "checksums.txt"), digest)):
        return "the TRTLLM-gen kernels are not on this machine"
    listed = [name for name in index.decode().split() if name.endswith((".cubin", ".h"))]
    if missing := sum(not (folder / name).exists() for name in listed):
        return f"this machine lacks {missing:,} of TRTLLM-gen's {len(listed):,} files"
    return None
