"""Checking that a report is a pure function that loads no kernel."""

import builtins
import os
import pickle
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.metadata import entry_points
from typing import Any, TypeAlias
from unittest import mock

from attnreg._errors import PluginError
from attnreg._registry.hooks import PROJECT
from attnreg._registry.plugin import Plugin
from attnreg._specs.config import Config
from attnreg._specs.layers import Spec
from attnreg._specs.validate import normalize
from attnreg.kit._report import Failure

Question: TypeAlias = tuple[Config, Spec]

_HEAVY_CAUSE = "import kernels in attnreg_build, and probe the machine in attnreg_unavailable"
_FRESH_PROCESS = """
import pickle, pkgutil, sys, attnreg
plugin = attnreg.Registry().register(pkgutil.resolve_name(sys.argv[1]))
for question in pickle.load(sys.stdin.buffer):
    plugin.report(*question)
print("\\n", *sys.modules)
"""


def report_faults(plugin: Plugin, questions: Sequence[Question]) -> Iterator[Failure]:
    """Ask each question twice, in two orders, and then in a process that has imported nothing."""
    heavy = {"torch", *map(normalize, plugin.info.libraries)}
    imported: set[str] = set()
    real_import = builtins.__import__

    def noting_import(name: str, *args: Any, **kwargs: Any) -> Any:
        imported.add(name)
        return real_import(name, *args, **kwargs)

    try:
        with mock.patch.object(builtins, "__import__", noting_import):
            answers = {question: plugin.report(*question) for question in questions}
            again = {question: plugin.report(*question) for question in reversed(questions)}
    except PluginError as error:
        yield Failure("pure_report", str(error), "a config that it cannot serve needs a Refusal")
        return
    for question, answer in answers.items():
        if answer != again[question]:
            detail = f"one question got {answer} and then {again[question]}"
            yield Failure("pure_report", detail, "it depends on something but config and spec")
    if loaded := _among(imported, heavy):
        yield Failure("light_report", f"attnreg_report imports {loaded}", _HEAVY_CAUSE)
    for entry in entry_points(group=PROJECT):
        if plugin.origin.partition(" (")[0] == entry.value:
            yield from _fresh_process_faults(entry.value, questions, heavy)


def _fresh_process_faults(
    source: str, questions: Sequence[Question], heavy: Collection[str]
) -> Iterator[Failure]:
    process = subprocess.run(
        [sys.executable, "-P", "-c", _FRESH_PROCESS, source],
        input=pickle.dumps(questions),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    output = process.stderr if process.returncode else process.stdout
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode:
        detail = f"in a new process, {source} fails with {last_line}"
        yield Failure("pure_report", detail, "it relies on what something else has set up")
    elif loaded := _among(last_line.split(), heavy):
        yield Failure("light_report", f"loading and asking {source} imports {loaded}", _HEAVY_CAUSE)


def _among(modules: Collection[str], packages: Collection[str]) -> str:
    return ", ".join(sorted({name.partition(".")[0] for name in modules} & {*packages}))
