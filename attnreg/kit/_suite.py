"""One backend's cases on one device: which there are, and running them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, TypeAlias

from attnreg._errors import ConfigError
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.explain import describe_spec
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.layers import Layer, Spec, group_layers
from attnreg._specs.validate import check_strings, choose, normalize
from attnreg.kit._batches import BatchSpec
from attnreg.kit._budget import ACCELERATOR, CPU, INTERPRETER
from attnreg.kit._cases import CaseSpec, NamedCases, own_cases, quick_cases, thorough_cases
from attnreg.kit._causes import is_named_mistake
from attnreg.kit._draws import drawn_cases
from attnreg.kit._planner import PlannedCase, Planner
from attnreg.kit._purity import report_faults
from attnreg.kit._report import Failure, RanOn, Report, Result, Status
from attnreg.kit._shrinking import EXPLAINED_BY_THE_STEP, shrink_options
from attnreg.kit._situations import SITUATIONS

if TYPE_CHECKING:
    from attnreg._runner import Driver

DriverFactory: TypeAlias = "Callable[[], Driver]"

_DRAW_ROUNDS = 8
_FAILURES_SHRUNK = 5
"""One fault tends to fail many cases, and shrinking each would take longer than running all."""


class Suite:
    """The arguments are those of `check`.

    Attributes:
        names: The chosen cases, in order.
    """

    def __init__(
        self,
        backend: str,
        registry: Registry | None,
        device: Device | str | None,
        driver: "DriverFactory | None",
        thorough: bool,
        spec: Layer | Sequence[Layer],
        config: Config | None,
        only: Collection[str],
    ) -> None:
        self._registry = registry_or_installed(registry)
        self._plugin, self._driver, self._thorough = self._registry[backend], driver, thorough
        self._own_layers = _distinct_specs(spec, config)
        device = _device_of(device, config)
        platform = _platform_of(driver) if driver else device.torch_type
        self._is_double, self._on_cpu = platform != device.torch_type, platform == "cpu"
        self._device, self._absence = (device, None) if self._is_double else _find(device)
        self._is_interpreted = device.platform in self._plugin.info.interpreted_on
        budget = INTERPRETER if self._is_interpreted else CPU if self._on_cpu else ACCELERATOR
        self._planner = Planner(
            self._plugin, self._registry, self._device, budget, thorough=thorough, config=config
        )
        self._failures = 0
        self._cases: dict[str, PlannedCase | Result] = {}
        wanted = set(map(normalize, check_strings("only", only)))
        # Planning all takes seconds. The report's case needs it, and so does a name's correction.
        if wanted and "report" not in wanted and not self._own_layers:
            self._cases |= self._accepted(self._named(wanted))
        if not wanted or wanted != self._cases.keys():
            self._cases = self._plan_own_cases() if self._own_layers else self._plan_cases()
        names = ["report", *self._cases]
        chosen = {choose("case", name, names) for name in only}
        self.names = [name for name in names if name in chosen or not only]

    def variant(self, name: str) -> str:
        case = self._cases.get(name)
        return case.variant if isinstance(case, PlannedCase) else ""

    def run(self, name: str) -> Result:
        if name == "report":
            failure = next(report_faults(self._plugin, list(self._planner.asked)), None)
            return Result(case=name, summary="is pure and loads no kernel", failure=failure)
        case = self._cases[name]
        return case if isinstance(case, Result) else self._run_case(name, case)

    def report(self, results: Sequence[Result]) -> Report:
        planned = (case for case in self._cases.values() if isinstance(case, PlannedCase))
        partners = [name for case in planned for name in case.plan.workspaces]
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
            results=tuple(results),
        )

    def _plan_cases(self) -> dict[str, PlannedCase | Result]:
        summary = f"the report accepts no case on {self._device.name}"
        return {**self._accepted(self._outlines())} or {"decode": self._refused("decode", summary)}

    def _named(self, wanted: Collection[str]) -> NamedCases:
        missing = set(wanted)
        for name, outline in self._outlines():
            if name in missing:
                missing.remove(name)
                yield name, outline
            if not missing:
                return

    def _outlines(self) -> NamedCases:
        yield from quick_cases(platform=self._device.platform, on_cpu=self._on_cpu)
        if not self._thorough:
            return
        plain = self._planner.plan(CaseSpec())
        offers = plain.plan.groups[0].served_by.offers if plain else ()
        sizes = sorted({size for offer in offers for size in offer.support.page_sizes})
        page = plain.plan.page_size if plain else 16
        yield from thorough_cases(on_cpu=self._on_cpu, page_sizes=sizes, plain_page=page)
        is_cheap = self._device.platform == "cpu" and not self._is_interpreted
        rounds = _DRAW_ROUNDS if is_cheap else 1
        yield from drawn_cases(self._planner.accepts, rounds=rounds, builds=is_cheap)

    def _plan_own_cases(self) -> dict[str, PlannedCase | Result]:
        cases: dict[str, PlannedCase | Result] = {}
        for index, layer in enumerate(self._own_layers):
            prefix = f"group_{index}_" * (len(self._own_layers) > 1)
            self._planner.refusals.clear()
            if layer.kind not in self._plugin.info.kinds:
                self._planner.refusals.append(f"does not serve {layer.kind} layers")
            elif unknown := [name for name in layer.features if name not in SITUATIONS]:
                self._planner.refusals.append(f"the kit cannot check {', '.join(unknown)}")
            elif self._planner.accepts_as_given(layer):
                outlines = own_cases(layer, on_cpu=self._on_cpu, thorough=self._thorough)
                cases |= {prefix + name: case for name, case in self._accepted(outlines).items()}
                continue
            name = f"{prefix}decode"
            cases[name] = self._refused(name, f"{layer.kind}, {describe_spec(layer)}")
        return cases

    def _accepted(self, outlines: NamedCases) -> dict[str, PlannedCase]:
        """Of two with one name, or that come to the same, the first is kept."""
        found: dict[tuple[object, ...], tuple[str, PlannedCase]] = {}
        names = set()
        for name, outline in outlines:
            if name not in names and (case := self._planner.plan(outline)):
                found.setdefault(case.identity, (name, case))
            names.add(name)
        return dict(found.values())

    def _refused(self, name: str, summary: str) -> Result:
        reason = next(iter(self._planner.refusals), "it serves no kind of layer")
        return Result(case=name, situation="decode", summary=summary, not_run=reason)

    def _run_case(self, name: str, case: PlannedCase) -> Result:
        from attnreg.kit._case_runner import CannotRunError, CaseRunner

        level = min(group.served_by.level for group in case.plan.groups)
        result = Result(case=name, situation=case.situation, summary=str(case), level=level)
        if obstacle := self._absence or self._unavailable(case):
            return replace(result, not_run=obstacle)
        shrinks = self._failures < _FAILURES_SHRUNK
        runner = CaseRunner(case, self._registry, self._new_driver, shrinks=shrinks)
        try:
            failure = runner.run()
        except CannotRunError as error:
            return replace(result, not_run=str(error))
        if failure:
            self._failures += 1
            if shrinks and (runner.failed_batch or failure.check == "capture"):
                failure = self._with_options(case, runner.failed_batch, failure)
        worst_error = float(f"{runner.worst_error:.2g}")
        return replace(result, failure=failure, steps=runner.steps, worst_error=worst_error)

    def _with_options(
        self, case: PlannedCase, batch: BatchSpec | None, failure: Failure
    ) -> Failure:
        """Run the one failing step under fewer and fewer of the case's options."""
        from attnreg.kit._case_runner import CaseRunner

        if failure.check not in EXPLAINED_BY_THE_STEP or is_named_mistake(failure):
            return failure

        def fails(outline: CaseSpec) -> bool:
            plainer = self._planner.plan_one_step(outline, case, batch or BatchSpec(()))
            if plainer is None or self._unavailable(plainer):
                return False
            return bool(CaseRunner(plainer, self._registry, self._new_driver, shrinks=False).run())

        return shrink_options(fails, case.outline, failure, compiles=not self._on_cpu)

    def _new_driver(self) -> "Driver":
        from attnreg._graphs.drivers import driver_for

        return self._driver() if self._driver else driver_for(self._device, self._registry)

    def _unavailable(self, case: PlannedCase) -> str | None:
        config = replace(case.plan.config, device=self._device)
        names = () if self._is_double else case.plan.workspaces
        return next(filter(None, (self._registry[n].unavailable(config) for n in names)), None)


def _distinct_specs(spec: Layer | Sequence[Layer], config: Config | None) -> list[Spec]:
    if not isinstance(config, Config | None):
        raise ConfigError(f"config must be an attnreg.Config, not {config!r}")
    if spec is None:
        return []
    layers = spec if isinstance(spec, Sequence) and not isinstance(spec, str) else [spec]
    if not (specs := list(group_layers(layers))):
        raise ConfigError("spec has no layer that keeps a cache or a state")
    for each in specs:
        each.shard(config.tp if config else 1)
    return specs


def _device_of(device: Device | str | None, config: Config | None) -> Device:
    if device is None:
        return config.device if config else Device.detect()
    device = device if isinstance(device, Device) else Device.named(device)
    if config and not config.device.detected and not device.matches(config.device):
        raise ConfigError(f"device is {device.name}, and the config's is {config.device.name}")
    return device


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
