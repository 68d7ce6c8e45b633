"""What `attnreg bench` measured, as users keep it and as the resolver reads it."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from attnreg._errors import ConfigError
from attnreg._resolver.storage import read_config, read_spec
from attnreg._specs.config import Config
from attnreg._specs.layers import Spec
from attnreg._specs.saved import read_saved
from attnreg._specs.validate import check_count, check_flag, check_positive

SCHEMA = 1
# Of the config, what decides which kernels run.
_CONDITIONS = ("dtype", "kv_dtype", "speculative_tokens")


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One backend's time for one layer on one step.

    Attributes:
        group: An index in `Measurements.specs`.
        case: The step's name.
        decode: Whether the step is a decode.
        us: The median in microseconds, the KV write and a share of the step's metadata included.
    """

    group: int
    backend: str
    case: str
    decode: bool
    us: float

    def __post_init__(self) -> None:
        check_flag("decode", self.decode)
        check_positive("us", self.us)


@dataclass(frozen=True, kw_only=True)
class Untimed:
    """A backend that has no times for a group.

    Attributes:
        failed: Whether it raised or gave a wrong output, and did not just refuse the group.
    """

    group: int
    backend: str
    reason: str
    failed: bool = False


@dataclass(frozen=True)
class Slowdowns:
    """For one group, each backend's time over the fastest's: the geometric mean over the cases.

    Attributes:
        failures: By backend, how it failed.
    """

    decode: dict[str, float]
    prefill: dict[str, float]
    failures: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """Backends' times on a model's layers. Give it to `resolve`, which then chooses by them.

    Attributes:
        config: What was measured under, the device included.
        specs: One rank's share of each group's spec.
        results: The times.
        untimed: The backends that have none, with the reason.
    """

    config: Config
    specs: tuple[Spec, ...]
    results: tuple[Timing, ...]
    untimed: tuple[Untimed, ...] = ()

    def __post_init__(self) -> None:
        for group in [each.group for each in self.results] + [each.group for each in self.untimed]:
            check_count("a result's group", group, least=0, most=len(self.specs) - 1)

    def check_fits(self, config: Config, specs: Sequence[Spec]) -> None:
        """Refuse a config or a model that these times say nothing of."""
        ours, theirs = self.config.device, config.device
        # A named device, such as h100, stands for any of its capability.
        if not ours.matches(theirs) or (theirs.detected and theirs.name != ours.name):
            raise ConfigError(f"the measurements are from {ours.name}, not from {theirs.name}")
        for name in _CONDITIONS:
            if (measured := getattr(self.config, name)) != (wanted := getattr(config, name)):
                raise ConfigError(
                    f"the measurements are for {name} {measured}, not {wanted}; measure again"
                )
        if not set(specs) & set(self.specs):
            raise ConfigError(
                "the measurements are of other layers, or of another tp; measure again"
            )

    def slowdowns(self, spec: Spec) -> Slowdowns | None:
        """`None` if no backend was run on such a layer."""
        results = [each for each in self.results if self.specs[each.group] == spec]
        failures = {
            each.backend: each.reason
            for each in self.untimed
            if each.failed and self.specs[each.group] == spec
        }
        if not (results or failures):
            return None
        kinds = ([each for each in results if each.decode is kind] for kind in (True, False))
        decode, prefill = map(_over_the_fastest, kinds)
        return Slowdowns(decode, prefill, failures)

    def to_json(self) -> str:
        """As `attnreg bench --json` prints it."""
        record = {
            "schema": SCHEMA,
            "results": [asdict(each) for each in self.results],
            "untimed": [asdict(each) for each in self.untimed],
            "groups": [{"kind": spec.kind, **asdict(spec)} for spec in self.specs],
            "config": asdict(self.config),
        }
        return json.dumps(record, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> "Measurements":
        """Read what `to_json` wrote, in this release or an earlier one."""
        return read_saved(text, SCHEMA, _from_record, refusal="cannot read the measurements")


def _from_record(record: dict[str, Any]) -> Measurements:
    return Measurements(
        config=read_config(record["config"]),
        specs=tuple(map(read_spec, record["groups"])),
        results=tuple(Timing(**each) for each in record["results"]),
        untimed=tuple(Untimed(**each) for each in record["untimed"]),
    )


def _over_the_fastest(results: list[Timing]) -> dict[str, float]:
    best: dict[str, float] = {}
    for each in results:
        best[each.case] = min(each.us, best.get(each.case, math.inf))
    ratios: dict[str, list[float]] = {}
    for each in results:
        ratios.setdefault(each.backend, []).append(each.us / best[each.case])
    means = {backend: statistics.geometric_mean(values) for backend, values in ratios.items()}
    return {backend: mean / min(means.values()) for backend, mean in means.items()}
