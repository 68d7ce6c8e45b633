"""The kit's two ways in: all cases in one call, or one case a test."""

import unittest
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path

from attnreg._errors import ConfigError
from attnreg._registry.registry import Registry
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.layers import Layer
from attnreg._specs.validate import check_flag
from attnreg.kit._report import Report, Result, Status
from attnreg.kit._suite import DriverFactory, Suite


@dataclass(frozen=True)
class Case:
    """One configuration to put a backend through. `str(case)` is its name."""

    name: str
    run: Callable[[], Result] = field(repr=False)
    """Runs it and returns the outcome."""
    variant: str = field(default="", kw_only=True)
    """Its dtypes, shapes and features. Cases that agree in this can share compiled kernels."""
    _report: Callable[[Sequence[Result]], Report] | None = field(
        default=None, kw_only=True, repr=False
    )

    def test(self, *, save_to: str | PathLike[str] | None = None) -> None:
        """Run it as a test: raise `AssertionError` if it fails, and skip if it cannot run.

        Args:
            save_to: A folder in which to leave a report of this case, for `Report.merge`.
        """
        if save_to is not None and not self._report:
            raise ConfigError("only a case that kit.cases has made can save a report")
        result = self.run()
        if save_to is not None and self._report:
            report = self._report([result])
            Path(save_to).mkdir(parents=True, exist_ok=True)
            Path(save_to, f"{report.backend}-{self.name}.json").write_text(report.to_json())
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
    spec: Layer | Sequence[Layer] = None,
    config: Config | None = None,
) -> list[Case]:
    """The cases that `check` would run, for use as test parameters. The arguments are the same."""
    suite = Suite(backend, registry, device, driver, thorough, spec, config, only)
    return [
        Case(name, partial(suite.run, name), variant=suite.variant(name), _report=suite.report)
        for name in suite.names
    ]


def check(
    backend: str,
    *,
    registry: Registry | None = None,
    device: Device | str | None = None,
    driver: "DriverFactory | None" = None,
    thorough: bool = False,
    only: Collection[str] = (),
    spec: Layer | Sequence[Layer] = None,
    config: Config | None = None,
    fail_fast: bool = False,
    on_result: Callable[[Result], object] | None = None,
) -> Report:
    """Check a backend against its own report and a float64 computation.

    Args:
        backend: Its name. One that only decodes is checked with its prefill backend.
        registry: By default, the installed plugins.
        device: By default, the config's, or the one at hand. One that this machine lacks needs a
            `driver`.
        driver: Makes a new driver for each case. If that keeps its tensors on another platform
            than `device`, the report says that it ran on a double.
        thorough: Whether to add the other dtypes, shapes, page sizes, layouts and table forms, and
            seeded draws that combine them.
        only: The names of the cases to run; by default, all.
        spec: A layer of your own, or a list of a model's layers, to check in place of the kit's.
        config: Your own dtypes, page size, drafts, ranks and limits, which every case then keeps.
        fail_fast: Whether to stop at the first case that fails.
        on_result: Called as each case ends.

    Raises:
        PluginError: The backend is unknown, or failed to load.
        ConfigError: The device, or a name in `only`, is unknown, or another argument is bad.
    """
    check_flag("fail_fast", fail_fast)
    suite = Suite(backend, registry, device, driver, thorough, spec, config, only)
    results = []
    for name in suite.names:
        results.append(suite.run(name))
        if on_result:
            on_result(results[-1])
        if fail_fast and results[-1].failure:
            break
    return suite.report(results)
