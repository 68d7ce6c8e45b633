"""Checks that the specs share, each raising an error that names the field."""

import difflib
import math
import reprlib
from collections.abc import Collection, Sequence
from numbers import Integral, Real

from attnreg._errors import ConfigError


def normalize(name: str) -> str:
    """Names are read in any letter case, with `-` or `_`."""
    return name.strip().lower().replace("-", "_")


def suggest(name: str, known: Collection[str]) -> str:
    """The end of an "unknown name" message: the nearest name, and all of them."""
    spellings = {normalize(each): each for each in known}
    nearest = difflib.get_close_matches(normalize(name), spellings, n=1)
    start = f"did you mean {spellings[nearest[0]]}? Choose" if nearest else "choose"
    return f"{start} from: {', '.join(known)}"


def choose(field: str, name: object, known: Collection[str]) -> str:
    """The member of `known` that `name` spells."""
    for candidate in known:
        if isinstance(name, str) and normalize(candidate) == normalize(name):
            return candidate
    raise ConfigError(f"unknown {field} {name!r}; {suggest(str(name), known)}")


def use_plain_ints(spec: object) -> None:
    """Turn a frozen dataclass's NumPy integers into Python's, which JSON can hold."""
    for name, value in vars(spec).items():
        if isinstance(value, Integral) and not isinstance(value, int):
            object.__setattr__(spec, name, int(value))


def check_count(field: str, value: object, *, least: int = 1, most: int = 2**31 - 1) -> int:
    """`value` as a Python int, which unlike NumPy's cannot overflow."""
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) <= most):
        raise ConfigError(f"{field} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def check_counts(field: str, values: object, *, most: int) -> tuple[int, ...]:
    """A list or an array of up to `most` counts, as Python ints."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence) or not 0 < len(listed) <= most:
        shown = reprlib.repr(values)
        raise ConfigError(f"{field} must be a list of 1 to {most} sizes, not {shown}")
    return tuple(check_count(f"each of {field}", value) for value in listed)


def check_positive(field: str, value: object) -> float:
    """`value` as a Python number."""
    if not isinstance(value, bool) and isinstance(value, Real):
        number = int(value) if isinstance(value, Integral) else float(value)
        if 0 < number < math.inf:
            return number
    raise ConfigError(f"{field} must be a positive, finite number, not {value!r}")


def check_flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"{field} must be True or False, not {value!r}")


def check_strings(field: str, values: object) -> tuple[str, ...]:
    """`values` as a tuple. A lone string is refused: it would be read letter by letter."""
    if not isinstance(values, list | tuple) or not all(isinstance(each, str) for each in values):
        raise ConfigError(f"{field} must be a list of strings, not {values!r}")
    return tuple(values)
