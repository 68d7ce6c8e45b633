"""The vendors' own source, read from the wheels that `make test` downloads and never installs."""

import ast
import functools
import inspect
import os
import zipfile
from pathlib import Path

import pytest

from attnreg import TESTED_VERSIONS

FOLDER = Path(__file__).parents[2] / ".wheels"


class Wheel:
    """A package's files. A missing wheel fails under `make`, and is a skip otherwise."""

    def __init__(self, package, version):
        found = sorted(FOLDER.glob(f"{package}*-{version}*.whl"))
        if not found:
            missing = pytest.fail if os.environ.get("ATTNREG_NEEDS_WHEELS") else pytest.skip
            missing(f"no wheel of {package} {version} is in {FOLDER}; run make wheels")
        self._path, self._package = found[-1], package

    def read(self, path):
        with zipfile.ZipFile(self._path) as wheel:
            return wheel.read(f"{self._package}/{path}")

    def definitions(self, path):
        """What a module and its classes define, by dotted name. The last overload is kept."""
        return _definitions(self.read(path))

    def signature(self, path, name):
        """A function's signature. A default that is no literal is given as its source."""
        arguments, kind = self.definitions(path)[name].args, inspect.Parameter
        defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
        groups = [
            (kind.POSITIONAL_OR_KEYWORD, arguments.args, defaults),
            (kind.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
        ]
        return inspect.Signature(
            inspect.Parameter(each.arg, passed, default=_value(default))
            for passed, names, values in groups
            for each, default in zip(names, values, strict=True)
        )


def both_ends(distribution):
    return sorted(set(TESTED_VERSIONS[distribution]))


@functools.cache
def _definitions(source):
    return dict(_named(ast.parse(source).body))


def _named(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        if isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{name}", each) for name, each in _named(node.body))
        if isinstance(node, ast.Assign | ast.AnnAssign):
            yield ast.unparse(getattr(node, "target", None) or node.targets[0]), node


def _value(node):
    try:
        return inspect.Parameter.empty if node is None else ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
