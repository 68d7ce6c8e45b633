"""Reading the JSON files that users keep."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from attnreg._errors import ConfigError, describe

T = TypeVar("T")


def read_saved(
    text: str | bytes, schema: int, build: Callable[[dict[str, Any]], T], *, refusal: str
) -> T:
    """What `build` makes of a record. Any fault in it is a `ConfigError` that starts `refusal`."""
    try:
        record = json.loads(text)
        if record["schema"] != schema:
            raise ConfigError(f"it has schema {record['schema']!r}; this attnreg reads {schema}")
        return build(record)
    except ConfigError as error:
        raise ConfigError(f"{refusal}: {error}") from None
    except KeyError as error:
        raise ConfigError(f"{refusal}: it lacks the key {error}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ConfigError(f"{refusal}: {describe(error)}") from error
