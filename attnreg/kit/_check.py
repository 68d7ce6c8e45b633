"""The kit's two ways in: all cases in one call, or one case a test."""

import functools
import unittest
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import TYPE_CHECKING, TypeAlias

from attnreg._errors import ConfigError
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._specs.device import Device
from attnreg._specs.validate import check_strings, choose
from attnreg.kit._purity import report_faults
from attnreg.kit._report import RanOn, Report, Result, Status
from attnreg.kit._setups import Setup, Survey

if TYPE_CHECKING:
    from attnreg._runner import Driver

DriverFactory: TypeAlias = "Callable[[], Driver]"


@dataclass(frozen=True)
class Case:
    """One configuration to put a backend through. `str(case)` is its name."""

    name: str
    run: Callable[[], Result] = field(repr=False)
    """Runs it and returns the outcome."""

    def test(self) -> None:
        """Run it as a test: raise `AssertionError` if it fails, and skip if it cannot run."""
        result = self.run()
        if result.status is Status.NOT_RUN:
            raise unittest.SkipTest(str(result.not_run))
        if result.status is Status.FAILED:
            raise AssertionError(str(result))

    def __str__(self) -> str:
        return self.name


def cases(
    backend: str,
    *,
    registry: Registry | None = None,
    device: Device | str | None = None,
    driver: "DriverFactory | None" = None,
    thorough: bool = False,
    only: Collection[str] = (),
) -> list[Case]:
    """The cases that `check` would run, for use as test parameters. The arguments are the same."""
    return _Subject(backend, registry, device, driver, thorough).cases(only)


def check(
    backend: str,
    *,
    registry: Registry | None = None,
    device: Device | str | None = None,
    driver: "DriverFactory | None" = None,
    thorough: bool = False,
    only: Collection[str] = (),
    on_result: Callable[[Result], object] | None = None,
) -> Report:
    """Check a backend against its own report and a float64 computation.

    Args:
        backend: Its name. One that only decodes is checked with its prefill backend.
        registry: By default, the installed plugins.
        device: By default, the one at hand. One that this machine lacks needs a `driver`.
        driver: Makes a new driver for each case. If that keeps its tensors on another platform
            than `device`, the report says that it ran on a double.
        thorough: Whether to add the other dtypes, shapes, page sizes, layouts and table forms.
        only: The names of the cases to run; by default, all.
        on_result: Called as each case ends.

    Raises:
        PluginError: The backend is unknown, or failed to load.
        ConfigError: The device, or a name in `only`, is unknown.
    """
    subject = _Subject(backend, registry, device, driver, thorough)
    results = []
    for case in subject.cases(only):
        results.append(case.run())
        if on_result:
            on_result(results[-1])
    return subject.report(tuple(results))


class _Subject:
    """One backend on one device."""

    def __init__(
        self,
        backend: str,
        registry: Registry | None,
        device: Device | str | None,
        driver: "DriverFactory | None",
        thorough: bool,
    ) -> None:
        self._registry = registry_or_installed(registry)
        self._plugin, self._driver, self._thorough = self._registry[backend], driver, thorough
        if not isinstance(device, Device):
            device = Device.detect() if device is None else Device.named(device)
        platform = _platform_of(driver) if driver else device.torch_type
        self._is_double = platform != device.torch_type
        self._device, self._absence = (device, None) if self._is_double else _find(device)
        self._survey = Survey(
            self._plugin, self._registry, self._device, on_cpu=platform == "cpu", thorough=thorough
        )
        self._setups = self._survey.setups()

    def cases(self, only: Collection[str]) -> list[Case]:
        runs: dict[str, Callable[[], Result]] = {"report": self._check_report}
        for name, setup in self._setups.items():
            runs[name] = functools.partial(self._run, name, setup)
        if not self._setups:
            runs["decode"] = self._refused
        chosen = {choose("case", name, runs) for name in check_strings("only", only)}
        return [Case(name, run) for name, run in runs.items() if name in chosen or not only]

    def report(self, results: tuple[Result, ...]) -> Report:
        partners = [name for setup in self._setups.values() for name in setup.plan.workspaces]
        infos = [self._registry[name].info for name in (self._plugin.name, *partners)]
        libraries = ["attnreg", "torch", *(name for info in infos for name in info.libraries)]
        platform = self._device.platform
        if not any(each.situation and each.status is not Status.NOT_RUN for each in results):
            ran_on = RanOn.NOTHING
        elif self._is_double:
            ran_on = RanOn.DOUBLE
        elif any(platform in info.interpreted_on for info in infos):
            ran_on = RanOn.INTERPRETER
        else:
            ran_on = RanOn.RECORDED if platform == "cpu" else RanOn.HARDWARE
        return Report(
            backend=self._plugin.name,
            device=self._device,
            ran_on=ran_on,
            libraries={name: _version(name) for name in dict.fromkeys(libraries)},
            thorough=self._thorough,
            results=results,
        )

    def _check_report(self) -> Result:
        failure = next(report_faults(self._plugin, list(self._survey.asked)), None)
        return Result(case="report", summary="is pure and loads no kernel", failure=failure)

    def _refused(self) -> Result:
        reason = next(iter(self._survey.refusals), "it serves no kind of layer")
        summary = f"the report accepts no case on {self._device.name}"
        return Result(case="decode", situation="decode", summary=summary, not_run=reason)

    def _run(self, name: str, setup: Setup) -> Result:
        from attnreg._graphs.drivers import driver_for
        from attnreg.kit._trial import Trial

        result = Result(
            case=name,
            situation=setup.recipe.situation,
            summary=str(setup),
            level=min(group.served_by.level for group in setup.plan.groups),
        )
        if obstacle := self._absence or self._unavailable(setup):
            return replace(result, not_run=obstacle)
        driver = self._driver() if self._driver else driver_for(self._device, self._registry)
        trial = Trial(setup, self._registry, driver)
        failure = trial.run()
        worst_error = float(f"{trial.worst_error:.2g}")
        return replace(result, failure=failure, steps=trial.steps, worst_error=worst_error)

    def _unavailable(self, setup: Setup) -> str | None:
        config = replace(setup.plan.config, device=self._device)
        names = () if self._is_double else setup.plan.workspaces
        return next(filter(None, (self._registry[n].unavailable(config) for n in names)), None)


def _platform_of(factory: "DriverFactory") -> str:
    from attnreg._runner import Driver

    driver = factory() if callable(factory) else None
    if not isinstance(driver, Driver):
        raise ConfigError(f"driver must be a function that makes a new Driver, not {factory!r}")
    driver.close()
    return driver.device.type


def _find(wanted: Device) -> tuple[Device, str | None]:
    """This machine's own device of that sort; failing that, `wanted` and why nothing can run."""
    try:
        here = Device.detect(wanted.torch_device)
    except ConfigError:
        return wanted, f"this machine has no {wanted.torch_device} device"
    if wanted.matches(here):
        return here, None
    return wanted, f"this machine has {here.name}, not {wanted.name}"


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
