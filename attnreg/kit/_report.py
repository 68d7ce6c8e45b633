"""What a run of the kit found, and its form as JSON."""

import enum
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from attnreg._errors import ConfigError
from attnreg._specs.device import Device
from attnreg._specs.modes import GraphSupport
from attnreg._specs.saved import read_saved
from attnreg._specs.validate import check_flag, check_strings

SCHEMA = 1


class Status(enum.StrEnum):
    """The outcome of a case, or of a whole run."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"


class RanOn(enum.StrEnum):
    """What executed the backend's kernels, and so how much a pass proves."""

    HARDWARE = "hardware"
    """The accelerator itself, with its own graphs."""
    RECORDED = "recorded driver"
    """The CPU, whose graphs are recorded operators."""
    INTERPRETER = "interpreter"
    """The same, with a device's kernels interpreted."""
    DOUBLE = "double"
    """A stand-in for the device and its library, on CPU tensors."""
    NOTHING = "no kernel ran"


@dataclass(frozen=True)
class Failure:
    """One broken rule.

    Attributes:
        check: The rule's name.
        detail: What was seen.
        cause: The likely cause.
        query_lens: The smallest batch found to show it, or `None` if it took no batch.
        computed_lens: That batch's earlier tokens.
    """

    check: str
    detail: str
    cause: str
    query_lens: tuple[int, ...] | None = None
    computed_lens: tuple[int, ...] | None = None

    def __str__(self) -> str:
        lines = [f"check {self.check}: {self.detail}"]
        if self.query_lens is not None:
            lengths = map(_listed, (self.query_lens, self.computed_lens or ()))
            lines.append("smallest batch: query_lens {}, computed_lens {}".format(*lengths))
        return "\n".join([*lines, f"likely cause: {self.cause}"])


def _listed(lengths: tuple[int, ...]) -> str:
    if len(lengths) <= 12:
        return str(list(lengths))
    return f"[{', '.join(map(str, lengths[:8]))}, ... {len(lengths)} in all]"


@dataclass(frozen=True, kw_only=True)
class Result:
    """One case's outcome.

    Attributes:
        case: Its name.
        situation: The support matrix's column that it bears on; `None` if it runs no kernel.
        summary: Its dtype, shapes and backends, and how large its steps were, in words.
        level: The graph support that was put to the test.
        steps: Steps that were run and found right.
        worst_error: The largest relative error of a head's output in those.
        failure: The first rule that it broke.
        not_run: Why it could not run.
    """

    case: str
    situation: str | None = None
    summary: str = ""
    level: GraphSupport | None = None
    steps: int = 0
    worst_error: float = 0.0
    failure: Failure | None = None
    not_run: str | None = None

    @property
    def status(self) -> Status:
        """Whether it passed, failed or did not run."""
        if self.failure:
            return Status.FAILED
        return Status.PASSED if self.not_run is None else Status.NOT_RUN

    def __str__(self) -> str:
        head = f"{self.status:8} {self.case}: {self.summary}"
        return "\n    ".join([head, *str(self.failure or self.not_run or "").splitlines()])


@dataclass(frozen=True, kw_only=True)
class Report:
    """One run of the kit on one backend and device. `str(report)` lists its cases.

    Attributes:
        libraries: Versions by distribution; `None` for one that is not installed.
    """

    backend: str
    device: Device
    ran_on: RanOn
    libraries: Mapping[str, str | None]
    thorough: bool
    results: tuple[Result, ...]

    @property
    def status(self) -> Status:
        """Failed if any case did. Otherwise passed, provided that the kernels ran at all."""
        if self.failures:
            return Status.FAILED
        decisive = [result for result in self.results if result.situation] or self.results
        ran = any(result.status is Status.PASSED for result in decisive)
        return Status.PASSED if ran else Status.NOT_RUN

    @property
    def passed(self) -> bool:
        """Whether `status` is `PASSED`."""
        return self.status is Status.PASSED

    @property
    def failures(self) -> list[Failure]:
        """The failure of each case that has one."""
        return [result.failure for result in self.results if result.failure]

    @property
    def tally(self) -> str:
        """How many cases had each outcome, in words."""
        statuses = [result.status for result in self.results]
        return ", ".join(f"{statuses.count(each)} {each}" for each in Status if each in statuses)

    def __str__(self) -> str:
        subject = f"{self.backend} on {self.device.name} ({self.ran_on})"
        return "\n".join(
            [*map(str, self.results), f"{subject}: {self.status}. Cases: {self.tally}."]
        )

    @classmethod
    def merge(cls, reports: Iterable[Self]) -> Self:
        """One report from the parts of a run that several processes shared.

        Of two results for one case, a failure is kept over a pass, and a pass over one not run.

        Raises:
            ConfigError: There is no report, or they differ in backend, device or versions.
        """
        parts = list(reports)
        if not parts or not all(isinstance(part, cls) for part in parts):
            raise ConfigError("merge takes one or more kit.Report objects")
        ran = [part for part in parts if part.ran_on is not RanOn.NOTHING] or parts
        versions = {item for part in parts for item in part.libraries.items()}
        for what, values in (
            ("backends", {part.backend for part in parts}),
            ("devices", {part.device.name for part in parts}),
            ("means", {str(part.ran_on) for part in ran}),
            *((f"versions of {n}", {str(v) for k, v in versions if k == n}) for n, _ in versions),
        ):
            if len(values) > 1:
                raise ConfigError(
                    f"the reports are of different {what}: {', '.join(sorted(values))}"
                )
        weight = [Status.NOT_RUN, Status.PASSED, Status.FAILED].index
        results: dict[str, Result] = {}
        for result in (result for part in parts for result in part.results):
            rivals = result, results.get(result.case, result)
            results[result.case] = max(rivals, key=lambda each: weight(each.status))
        return replace(
            ran[0],
            libraries={name: v for part in parts for name, v in part.libraries.items()},
            thorough=any(part.thorough for part in parts),
            results=tuple(results.values()),
        )

    def to_json(self) -> str:
        """The report as `attnreg check --json` prints it."""
        results = [
            {**asdict(each), "level": getattr(each.level, "name", None), "status": each.status}
            for each in self.results
        ]
        record = {"schema": SCHEMA, "status": self.status, **asdict(self), "results": results}
        return json.dumps(record, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote.

        Raises:
            ConfigError: It is not such a report.
        """
        return read_saved(text, SCHEMA, cls._from_record, refusal="not a check report")

    @classmethod
    def _from_record(cls, record: dict[str, Any]) -> Self:
        device = Device(**record["device"])
        check_strings("its names", [record["backend"], device.name])
        check_strings("its versions", [each or "" for each in record["libraries"].values()])
        check_flag("thorough", record["thorough"])
        return cls(
            backend=record["backend"],
            device=device,
            ran_on=RanOn(record["ran_on"]),
            libraries=record["libraries"],
            thorough=record["thorough"],
            results=tuple(_result(**each) for each in record["results"]),
        )


def _result(status: str, level: str | None, failure: Any, **fields: Any) -> Result:
    if failure is not None:
        lengths = {key: tuple(value) for key, value in failure.items() if isinstance(value, list)}
        failure = Failure(**failure | lengths)
    parsed = None if level is None else GraphSupport.parse(level)
    result = Result(level=parsed, failure=failure, **fields)
    check_strings("a case's names", [result.case, result.situation or ""])
    if result.status != status:
        raise ConfigError(f"case {result.case} is marked {status!r}, yet it has {result.status}")
    return result
