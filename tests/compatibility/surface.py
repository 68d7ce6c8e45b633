"""The public surface, one fact a line. `python -m tests.compatibility.surface` prints it."""

import ast
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import tempfile
from pathlib import Path

import typer

import attnreg
from attnreg import Choice, LoadFailure, Offer, Plugin, Rejection
from attnreg._cli import app, main
from attnreg._registry import hooks
from tests.support.models import tiny_config

# The first release gave these no public names, and pinned them as what its attributes return.
REACHABLE = (Choice, Offer, Rejection, Plugin, LoadFailure)
MADE_BY_ATTNREG = (attnreg.PreparedStep, Plugin, attnreg.Event, attnreg.Graph)
# Under these JSON keys, the next keys are data, such as backends' names.
NAMED_BY_DATA = {"rejected", "reports", "libraries"}


def signature(name, function):
    """A line for each parameter, so that adding an optional one adds a line and changes none."""
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = place if each.kind < each.VAR_POSITIONAL else each.kind.name.lower()
        default = "required" if each.default is each.empty else f"= {each.default!r}"
        if each.name != "self" and not each.name.startswith("_"):
            yield f"{name}({where}: {each.name} {default})"


def assigned(cls):
    """The attributes that its methods set."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def members(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if base.__name__ in attnreg.__all__]
    yield from (f"{name} is a {base}" for base in bases)
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in cls)
    elif cls not in MADE_BY_ATTNREG and (
        inspect.isfunction(cls.__init__) or issubclass(cls, tuple)
    ):
        yield from signature(name, cls)
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in dict.fromkeys(
        [*fields, *vars(cls), *inspect.get_annotations(cls), *assigned(cls)]
    ):
        value = inspect.getattr_static(cls, member, None)
        if member.startswith("_") or type(value) is cls:
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield from signature(f"{name}.{member}", getattr(cls, member))
        else:
            yield f"{name}.{member}"
    yield from (f"{name}.{each} is abstract" for each in getattr(cls, "__abstractmethods__", ()))


def python_names():
    for module in (attnreg, attnreg.bench, attnreg.hf, attnreg.kit):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from signature(name, value)
    for cls in REACHABLE:
        yield from members(f"reachable {cls.__name__}", cls)
    for name in vars(hooks):
        if name.startswith("attnreg_"):
            yield from signature(f"hook {name}", getattr(hooks, name))
    yield from (f"hook {name} is required" for name in hooks.REQUIRED)


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for each in command.params:
            yield from (f"flag {name} {flag}" for flag in (*each.opts, *each.secondary_opts))


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.rpartition('.')[2] in NAMED_BY_DATA else key}"
            yield inner
            yield from keys(inner, item)


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        hybrid, latent = (str(Path(folder, f"{name}.json")) for name in ("hybrid", "latent"))
        tiny_config("lfm2").to_json_file(hybrid)
        tiny_config("deepseek_v3").to_json_file(latent)
        for command in (
            ["backends", "--device", "cpu"],
            ["explain", hybrid, "--device", "cpu", "--no-piecewise"],
            ["explain", latent, "--device", "cpu"],
            ["generate", hybrid, "a", "--device", "cpu", "--random-weights", "--max-new-tokens=1"],
            [
                "bench",
                hybrid,
                "--max-seqs=1",
                "--max-seq-len=2",
                "--only=reference",
                "--only=trtllm",
            ],
            ["check", "state", "--device", "cpu", "--case", "decode"],
            ["matrix", "--built-in", "--reports", str(Path(__file__).with_name("reports"))],
        ):
            with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
                main([*command, "--json"])
            yield from keys(f"json {command[0]}", json.loads(out.getvalue()))


def surface():
    return sorted({*python_names(), *flags(), *json_keys()})


if __name__ == "__main__":
    print("\n".join(surface()))
