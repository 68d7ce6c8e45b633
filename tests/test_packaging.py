"""What a user installs: a wheel, built from the source distribution."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "attnreg": ROOT,
    "attnreg_backends": ROOT / "backends",
    "attnreg_plugins": ROOT / "plugins",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("wheel")
    source = scratch / "source"  # setuptools writes in the folder that it builds
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    for folder in ("attnreg", "backends", "plugins", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=litter)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, source]
    subprocess.run(build, check=True)
    (built,) = scratch.glob("*.whl")
    return built


def test_it_holds_the_three_typed_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {
        module.relative_to(parent).as_posix()
        for package, parent in PACKAGES.items()
        for module in (parent / package).rglob("*.py")
    }
    assert packed == modules | {f"{package}/py.typed" for package in PACKAGES}


def test_its_plugins_load_with_no_torch(wheel, tmp_path):
    script = """
import sys, attnreg
registry = attnreg.Registry.discover()
print(attnreg.__file__, sys.modules["attnreg_plugins"].__file__, "torch" in sys.modules)
print(*(plugin.name for plugin in registry))
"""
    environment = {**os.environ, "PYTHONPATH": str(wheel)}
    out = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    origins, names = out.splitlines()
    files = (wheel / package / "__init__.py" for package in ("attnreg", "attnreg_plugins"))
    assert origins == "{} {} False".format(*files)
    built_in = {module.stem for module in ROOT.glob("plugins/attnreg_plugins/[!_]*.py")}
    assert built_in <= set(names.split())


def test_its_entry_point_for_vllm_loads_no_plugin_and_no_torch(wheel, tmp_path):
    script = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["attnreg"].load()
print("ATTNREG_TRITON" in sys.modules["attnreg._vllm"]._entry_names(), *sys.modules)
"""
    environment = {**os.environ, "PYTHONPATH": str(wheel)}
    is_offered, *loaded = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    ).split()
    assert is_offered == "True"
    assert not {"torch", "vllm", "attnreg_plugins"} & set(loaded)
