"""Unmodified transformers models on attnreg's backends and graphs.

torch and transformers are loaded when a name that needs them is first used.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from attnreg._errors import ModelError
from attnreg._specs.layers import Layer
from attnreg.hf._configs import read_config
from attnreg.hf._configs.sources import INSTALL_HINT

if TYPE_CHECKING:
    from attnreg.hf._engine import Engine, Generation, generate
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'attnreg.hf' has no attribute {name!r}")
        if importlib.util.find_spec("transformers") is None:
            raise ModelError(INSTALL_HINT)
        return getattr(importlib.import_module("attnreg.hf._engine"), name)


def layer_specs(source: Any, *, spans: bool = False) -> list[Layer]:
    """The layers that a model's config declares, ready for `attnreg.resolve`.

    Args:
        source: A hub id, a folder, a JSON file, a dict or a transformers config.
        spans: Whether batches will have `spans`, as prompts with images do. The layers in which
            the model lets such tokens see each other then need a backend that supports that.
    """
    return list(read_config(source, spans=spans).layers)


__all__ = ["Engine", "Generation", "generate", "layer_specs"]
