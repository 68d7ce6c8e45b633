"""Saved check reports, and what they show of one cell."""

import enum
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from attnreg._errors import ConfigError
from attnreg._specs.device import Device
from attnreg._specs.modes import GraphSupport
from attnreg._specs.platforms import installed_platforms
from attnreg.kit import RanOn, Report, Status


class Evidence(enum.StrEnum):
    """How far a cell rests on a run."""

    DECLARED = "declared"
    DOUBLE = "double"
    VERIFIED = "verified"
    FAILED = "failed"


def read_reports(places: Iterable[Path]) -> dict[str, Report]:
    """The reports in these files and folders, by file name."""
    files = {
        file.resolve(): file
        for place in places
        for file in (sorted(place.glob("*.json")) if place.is_dir() else [place])
    }
    reports = {}
    for file in files.values():
        try:
            report = Report.from_json(file.read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        except ConfigError as error:
            raise ConfigError(f"{file} is {error}") from None
        reports[str(file) if file.name in reports else file.name] = report
    return reports


def row_for(device: Device) -> Device:
    """The named device that `device` is one of, such as `h100`; failing that, itself."""
    for named in installed_platforms().named_devices():
        # An A1000 is no A100, while a 910B3 is a 910B.
        pattern = _letters(named.name) + (r"(?!0)" if named.name[-1].isdigit() else "")
        if named.matches(device) and re.search(pattern, _letters(device.name)):
            return named
    return device


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def weigh(
    reports: Mapping[str, Report], situation: str, level: GraphSupport
) -> tuple[Evidence, tuple[str, ...]]:
    """What one backend's reports from one device show of a claim, and which of them show it.

    Any failure counts against it. A pass counts only if it was at the level now claimed, or above.
    """
    shown: dict[Evidence, dict[str, None]] = {evidence: {} for evidence in Evidence}
    for name, report in reports.items():
        passed = Evidence.DOUBLE if report.ran_on is RanOn.DOUBLE else Evidence.VERIFIED
        for result in report.results:
            if result.failure and result.situation in (situation, None):
                shown[Evidence.FAILED][name] = None
            elif (result.status, result.situation) == (Status.PASSED, situation) and (
                result.level is not None and result.level >= level
            ):
                shown[passed][name] = None
    strongest = next((each for each in reversed(Evidence) if shown[each]), Evidence.DECLARED)
    return strongest, tuple(shown[strongest])
