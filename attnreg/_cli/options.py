"""The options that commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, BinaryIO

import typer

from attnreg._errors import ConfigError
from attnreg._registry.registry import Registry
from attnreg._resolver.measurements import Measurements
from attnreg._specs.config import EVERY_GROUP, Config
from attnreg._specs.device import Device
from attnreg._specs.platforms import installed_platforms

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
OnlyThese = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only this one. Repeatable.")
]
MeasurementsFile = Annotated[
    typer.FileBinaryRead | None,
    typer.Option(metavar="FILE", help="Choose backends by what `attnreg bench --json` printed."),
]
_NAMED = ", ".join(device.name for device in installed_platforms().named_devices())
DEVICE_HELP = f"{_NAMED}, or sm90, cuda:1 and the like. Detected unless given."


def _backend_names(values: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for value in values:
        group, _, name = value.rpartition("=")
        if names.setdefault(group or EVERY_GROUP, name) != name:
            raise ConfigError(f"two backends are named for {group or 'every group'}")
    return names


def _sizes(value: str) -> list[int]:
    try:
        return [int(size) for size in value.replace(",", " ").split()]
    except ValueError:
        raise ConfigError(
            f"sizes must be whole numbers with commas between, not {value!r}"
        ) from None


# Each of Config's fields that has a flag: its type on the command line, and its help.
_CONFIG_OPTIONS: dict[str, tuple[Any, str]] = {
    "device": (str, DEVICE_HELP),
    "backend": (list[str], "NAME, or GROUP=NAME with a kind or a group's index. Repeatable."),
    "prefill_backend": (list[str], "Likewise, for the steps that are not decodes."),
    "mode": (str, "NONE, PIECEWISE, FULL_DECODE_ONLY, FULL_AND_PIECEWISE (the default) or FULL."),
    "speculative_tokens": (int, "The most draft tokens that a decode verifies for each request."),
    "tree_drafts": (bool, "Plan for trees of drafts."),
    "max_seqs": (int, "The most requests in a step."),
    "max_tokens": (int, "The most tokens in a step."),
    "max_seq_len": (int, "The most tokens in a request."),
    "page_size": (int, "Tokens a cache page."),
    "dtype": (str, "float32, float16 or bfloat16."),
    "kv_dtype": (str, "auto, fp8 (e4m3) or e5m2."),
    "tp": (int, "Tensor-parallel ranks."),
    "decode_sizes": (str, "Token counts of the decode graphs, such as 1,2,4."),
    "ragged_sizes": (str, "Token counts of the graphs for decodes with drafts of any length."),
    "mixed_sizes": (str, "Token counts of the other graphs."),
    "piecewise": (bool, "Allow piecewise graphs (the default)."),
    "compile": (bool, "Compile the model between its attention calls."),
    "strict": (bool, "Make a downgrade an error."),
}
_METAVARS = {list[str]: "NAME"}
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _backend_names,
    "prefill_backend": _backend_names,
    "decode_sizes": _sizes,
    "ragged_sizes": _sizes,
    "mixed_sizes": _sizes,
}


def read_measurements(file: BinaryIO | None) -> Measurements | None:
    return Measurements.from_json(file.read()) if file else None


def check_before_model(options: dict[str, Any], registry: Registry) -> Config:
    """Reading a model takes seconds, so first refuse what is wrong whatever the model."""
    # The cache's dtype depends on the model's, and detecting the device loads torch.
    config = Config(**{"device": "cpu", **options, "kv_dtype": "auto"})
    for _, name in (*config.backend, *config.prefill_backend):
        registry[name]
    return config if "device" in options else replace(config, device=Device.detect())


def with_config_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each config option. It receives those given as `**options`."""
    return _with_flags(tuple(_CONFIG_OPTIONS), command)


def with_these_config_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return functools.partial(_with_flags, names)


def _with_flags(names: tuple[str, ...], command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name in names:
            if (value := arguments.pop(name)) not in (None, []):
                arguments[name] = _PARSERS[name](value) if name in _PARSERS else value
        command(**arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None,
                typer.Option(metavar=_METAVARS.get(kind), help=text, rich_help_panel="Plan"),
            ],
        )
        for name, (kind, text) in _CONFIG_OPTIONS.items()
        if name in names
    ]
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in [*own, *shared]}
    return wrapper
