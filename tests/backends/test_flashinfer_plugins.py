"""What the three FlashInfer plugins report, and what the resolver makes of it."""

import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import pytest

import attnreg
from attnreg import AttentionSpec, Config, Device, GraphSupport, Latent, Refusal, Registry, kit

REGISTRY = Registry.discover()
LLAMA = AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
DEEPSEEK = AttentionSpec(num_heads=128, num_kv_heads=128, head_dim=192, latent=Latent(512, 64))
GPT_OSS = AttentionSpec(num_heads=64, num_kv_heads=8, head_dim=64, sinks=True)
VERIFIED = Path(__file__).parents[2] / "docs" / "verified"
CUBINS = ("include/flashInferMetaInfo.h", "context.cubin", "generation.cubin")


def report(backend, spec, device, **options):
    return REGISTRY[backend].report(Config(device=device, **options), spec)


def heads(spec, count, kv_count):
    return replace(spec, num_heads=count, num_kv_heads=kv_count)


def test_speculation_keeps_full_decode_graphs_on_blackwell():
    plan = attnreg.resolve([LLAMA], Config(device="b200", speculative_tokens=3, strict=True))
    assert (plan.groups[0].backend, plan.mode) == ("trtllm", "FULL_AND_PIECEWISE")


@pytest.mark.parametrize("device", ["a100", "h100", "b200", "rtx5090"])
def test_deepseek_gets_flashinfer_mla(device):
    plan = attnreg.resolve([DEEPSEEK], Config(device=device, speculative_tokens=1, strict=True))
    assert plan.groups[0].backend == "flashinfer_mla"


@pytest.mark.parametrize("count", [20, 40])
def test_trtllm_gen_pads_latent_heads(count):
    plan = attnreg.resolve([heads(DEEPSEEK, count, count)], Config(device="b200"))
    assert plan.groups[0].backend == "flashinfer_mla"


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("device", ["rtx4090", "h100", "b200", "rtx5090"])
def test_only_trtllm_gen_is_given_sinks(device, kv_dtype):
    plan = attnreg.resolve([GPT_OSS], Config(device=device, kv_dtype=kv_dtype))
    ours = {"flashinfer", "trtllm"} & plan.workspaces.keys()
    assert ours == ({"trtllm"} if (device, kv_dtype) == ("b200", "auto") else set())


@pytest.mark.parametrize(
    ("backend", "spec", "device", "options", "reason"),
    [
        ("flashinfer", LLAMA, "sm75", {}, "compute capability 80"),
        ("flashinfer", LLAMA, "h100", {"dtype": "float32"}, "not float32"),
        ("flashinfer", replace(LLAMA, head_dim=96), "h100", {}, "not 96"),
        ("flashinfer", replace(LLAMA, head_dim=512), "sm86", {}, "not 512"),
        ("trtllm", LLAMA, "a100", {}, "not on SM80"),
        ("trtllm", LLAMA, "sm110", {}, "not on SM110"),
        ("trtllm", LLAMA, "b200", {"kv_dtype": "e5m2"}, "not float8_e5m2"),
        ("trtllm", LLAMA, "b200", {"kv_dtype": "fp8", "dtype": "fp16"}, "not float16"),
        ("trtllm", replace(LLAMA, soft_cap=30.0), "b200", {}, "soft_cap"),
        ("trtllm", heads(LLAMA, 48, 2), "b200", {}, "not 24"),
        ("trtllm", heads(LLAMA, 64, 1), "h100", {}, "not 64"),
        ("trtllm", GPT_OSS, "h100", {}, "only on SM10x"),
        ("flashinfer_mla", heads(DEEPSEEK, 20, 20), "h100", {}, "power of two"),
        ("flashinfer_mla", heads(DEEPSEEK, 96, 96), "b200", {}, "up to 64, or 128, not 96"),
        ("flashinfer_mla", replace(DEEPSEEK, latent=Latent(256, 32)), "h100", {}, "not 32"),
        ("flashinfer_mla", DEEPSEEK, "h100", {"max_tokens": 16384}, "lower max_tokens"),
        ("flashinfer_mla", DEEPSEEK, "a100", {"kv_dtype": "fp8"}, "on SM90"),
        ("flashinfer_mla", DEEPSEEK, "b200", {"kv_dtype": "fp8"}, "fp8 query"),
        ("flashinfer_mla", DEEPSEEK, "b200", {"dtype": "fp16"}, "not float16"),
    ],
)
def test_a_refusal_names_its_cause(backend, spec, device, options, reason):
    refusal = report(backend, spec, device, **options)
    assert isinstance(refusal, Refusal)
    assert reason in " ".join(refusal.reasons)


@pytest.mark.parametrize(
    ("spec", "device", "options"),
    [
        (LLAMA, "a100", {}),
        (LLAMA, "h100", {"dtype": "float16"}),
        (LLAMA, "h100", {"kv_dtype": "e5m2"}),
        (replace(LLAMA, head_dim=256), "h100", {}),
        (replace(LLAMA, window=4096, soft_cap=50.0), "h100", {}),
    ],
)
def test_flashinfer_claims_no_mixed_graphs_that_were_not_checked(spec, device, options):
    support = report("flashinfer", spec, device, **options)
    assert support.level is GraphSupport.UNIFORM_BATCH
    assert "checked only on SM90" in support.reason


def test_flashinfer_claims_mixed_graphs_on_the_strength_of_a_run_on_hardware():
    saved = kit.Report.from_json((VERIFIED / "flashinfer-h100.json").read_text())
    assert (saved.passed, saved.ran_on) == (True, kit.RanOn.HARDWARE)
    proved = {each.case for each in saved.results if each.level is GraphSupport.ALWAYS}
    assert proved >= {"decode", "head_64", "sliding", "soft_cap", "fp8_kv"}
    assert report("flashinfer", LLAMA, "h100").level is GraphSupport.ALWAYS


def test_an_engines_page_is_split_into_kernel_pages():
    plan = attnreg.resolve([LLAMA], Config(device="b200", backend="trtllm", page_size=544))
    assert plan.kernel_page(plan.groups[0].served_by.decode) == 32


@pytest.fixture
def library(monkeypatch, tmp_path):
    """As much of a healthy installation as the plugins look at."""
    for name in ("bin/nvcc", "bin/ninja", *(f"fmha/{each}" for each in CUBINS)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    index = "".join(f"{sha256(b'').hexdigest()} {name}\n" for name in CUBINS).encode()
    (tmp_path / "fmha/checksums.txt").write_bytes(index)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("FLASHINFER_NVCC", raising=False)

    def load_cubin(path, digest):
        found = Path(path).read_bytes() if Path(path).exists() else b""
        return found if sha256(found).hexdigest() == digest else None

    env = SimpleNamespace(
        has_flashinfer_jit_cache=lambda: False,
        FLASHINFER_AOT_PROVIDERS=(),
        get_aot_artifacts=lambda name: (),
        FLASHINFER_CUBIN_DIR=tmp_path,
    )
    jit = SimpleNamespace(
        env=env,
        cpp_ext=SimpleNamespace(get_cuda_path=lambda: tmp_path),
        cubin_loader=SimpleNamespace(load_cubin=load_cubin),
    )
    artifacts = SimpleNamespace(
        ArtifactPath=SimpleNamespace(TRTLLM_GEN_FMHA="fmha"),
        CheckSumHash=SimpleNamespace(TRTLLM_GEN_FMHA=sha256(index).hexdigest()),
    )
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(__version__="0.7.10", jit=jit))
    monkeypatch.setitem(sys.modules, "flashinfer.artifacts", artifacts)
    return sys.modules["flashinfer"]


def group_on(device):
    config = Config(device=replace(Device.named(device), detected=True))
    registry = Registry(sys.modules[f"attnreg_plugins.{name}"] for name in ("trtllm", "flashinfer"))
    try:
        return attnreg.resolve([LLAMA], config, registry=registry).groups[0]
    except attnreg.NoBackendError as error:
        return error.groups[0]


def why_not(device):
    return {each.backend: " ".join(each.reasons) for each in group_on(device).rejected}


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("checksums.txt", Path.unlink, "are not on this machine"),
        ("checksums.txt", lambda path: path.write_text(""), "are not on this machine"),
        *((name, Path.unlink, "lacks 1 of TRTLLM-gen's 3 files") for name in CUBINS),
    ],
)
def test_without_all_the_cubins_selection_moves_on(library, tmp_path, name, spoil, reason):
    assert group_on("b200").backend == "trtllm"
    spoil(tmp_path / "fmha" / name)
    assert group_on("b200").backend == "flashinfer"
    assert f"{reason}; run flashinfer download-cubin" in why_not("b200")["trtllm"]
    assert "priority" in why_not("h100")["trtllm"]  # XQA needs none


@pytest.mark.parametrize("tool", ["nvcc", "ninja"])
def test_without_a_build_tool_only_this_versions_kernels_for_this_gpu_will_do(
    library, tmp_path, tool
):
    env = library.jit.env
    (tmp_path / "bin" / tool).unlink()
    assert f"no {tool}" in why_not("h100")["flashinfer"]
    env.has_flashinfer_jit_cache = lambda: True
    assert "for another version or GPU" in why_not("h100")["flashinfer"]
    env.FLASHINFER_AOT_PROVIDERS = [SimpleNamespace(modules={"prefill"})]
    assert "for another version or GPU" in why_not("h100")["flashinfer"]
    env.get_aot_artifacts = lambda name: (f"{name}.so",)
    assert group_on("h100").backend == "flashinfer"


def test_the_compiler_is_the_one_that_flashinfer_would_start(library, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHINFER_NVCC", str(tmp_path / "elsewhere"))
    assert "no nvcc" in why_not("h100")["flashinfer"]
    (tmp_path / "bin/nvcc").rename(tmp_path / "elsewhere")
    assert group_on("h100").backend == "flashinfer"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "is not installed"),
        ("__version__ = '0.7.6.post1'", "0.7.6.post1 is older than 0.7.8"),
        ("raise PermissionError('read-only home')", "PermissionError: read-only home"),
        ("import one_of_its_needs", "No module named 'one_of_its_needs'"),
    ],
)
def test_a_library_that_cannot_run_gives_the_install_command(library, tmp_path, source, reason):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flashinfer", None)
        if source:
            (tmp_path / "flashinfer.py").write_text(source)
            patch.syspath_prepend(tmp_path)
            del sys.modules["flashinfer"]
        found = why_not("h100")["flashinfer"]
    assert reason in found
    assert 'pip install -U "flashinfer-python>=0.7.8"' in found
