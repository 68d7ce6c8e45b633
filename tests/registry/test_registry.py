import subprocess
import sys

import pytest

import attnreg
from attnreg import PluginError, Registry, hookimpl
from tests.support.distributions import write_distribution
from tests.support.plugins import make_plugin
from tests.support.toy import FULL, plan_for

GOOD = "from tests.support.plugins import *\nglobals().update(vars(make_plugin({name!r})))\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install modules, given as source by entry-point name, and discover afresh."""

    def install(**sources):
        lines = ["[attnreg]"]
        for name, source in sources.items():
            (tmp_path / f"{tmp_path.name}_{name}.py").write_text(source)
            lines.append(f"{name} = {tmp_path.name}_{name}")
        write_distribution(tmp_path, "outside", "\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        return Registry.discover()

    return install


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise PermissionError('no access')", "PermissionError: no access"),
        ("print('bye'); raise SystemExit(3)", "SystemExit: 3"),
        ("def (", "SyntaxError"),
        ("", "lacks the hooks attnreg_backend"),
        (GOOD.format(name="reference"), "duplicate name: 'reference'"),
        (
            GOOD.format(name="bad") + "attnreg_unavailabel = hookimpl(lambda: None)",
            "did you mean attnreg_unavailable",
        ),
        (GOOD.format(name="bad") + "attnreg_driver = lambda: None", "not marked"),
        (GOOD.format(name="bad") + "attnreg_report = hookimpl(lambda cfg: None)", "cfg"),
    ],
)
def test_a_broken_plugin_is_listed_and_stops_no_other(install, capsys, source, cause):
    registry = install(bad=source, good=GOOD.format(name="good"))
    (failure,) = registry.failures
    assert failure.name == "bad"
    assert cause in failure.cause
    assert not capsys.readouterr().out
    assert registry["reference"].origin.startswith("attnreg_plugins")
    plan = plan_for([FULL], registry, backend="good")
    assert any(cause in warning for warning in plan.warnings)
    with pytest.raises(PluginError, match=cause):
        plan_for([FULL], registry, backend="bad")


def test_private_registries_are_apart():
    registry = Registry([make_plugin("mine")])
    assert [plugin.name for plugin in registry] == ["mine"]
    with pytest.raises(PluginError, match="unknown backend 'mine'"):
        Registry.discover()["mine"]
    with pytest.raises(PluginError, match="duplicate name"):
        registry.register(make_plugin("MINE"))


def test_another_contract_is_refused():
    with pytest.raises(PluginError, match="written for plugin contract 3"):
        Registry([make_plugin("future", contract=3)])


@pytest.mark.parametrize("report", [lambda: 1 / 0, lambda: "yes", lambda: sys.exit(1)])
def test_a_faulty_report_is_a_refusal_and_a_warning(report):
    faulty = make_plugin("faulty")
    faulty.attnreg_report = hookimpl(report)
    with pytest.warns(attnreg.AttnregWarning, match="plugin faulty is at fault"):
        plan = attnreg.resolve(
            [FULL], attnreg.Config(device="cpu"), registry=Registry([faulty, make_plugin("fine")])
        )
    assert plan.groups[0].backend == "fine"


def test_importing_and_resolving_load_no_torch_and_no_kernel():
    script = """
import sys, attnreg
spec = attnreg.AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128)
for device in ("cpu", "a100", "h100", "b200", "ascend-910b"):
    plan = attnreg.resolve([spec, None], attnreg.Config(device=device))
    assert str(plan) and attnreg.Plan.from_json(plan.to_json()) == plan
heavy = {"torch", "triton", "flashinfer", "torch_npu", "numpy", "transformers"} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", script], check=True)
