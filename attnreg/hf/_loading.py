"""Loading a model and its tokenizer for the command line. Remote code is never run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    logging,
)

from attnreg._errors import AttnregError, ModelError, describe
from attnreg.hf._configs.families import MISLABELLED
from attnreg.hf._configs.sources import checked_copy, find_file, load_file

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")


def load_tokenizer(name: str) -> Any:
    """The model's tokenizer; `None` for a config's file, or a folder that has none."""
    path = Path(os.path.expanduser(name))
    if path.exists() and not any(any(path.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return None
    with _loading(f"the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A model with its saved weights."""
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    with _loading(name):
        path = os.path.expanduser(name)
        auto = _auto_class(AutoConfig.from_pretrained(path, trust_remote_code=False))
        model, report = auto.from_pretrained(
            path, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
        return model.to(device)


def random_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A model of the config's shape, with seeded random weights."""
    record = checked_copy(load_file(find_file(name)))
    family, classes = str(record.get("model_type")), str(record.get("architectures"))
    if family not in CONFIG_MAPPING or any(each in classes for each in MISLABELLED):
        raise ModelError(f"transformers has no code for the model in {name}")
    with _loading(name):
        config = CONFIG_MAPPING[family].from_dict(record)
        with torch.device("meta"):
            size = _auto_class(config).from_config(config, dtype=dtype).get_memory_footprint()
        if size > (memory := _memory(device)):
            raise ModelError(
                f"{name} takes {size / 2**30:.0f} GiB, and {device} has {memory / 2**30:.0f} GiB"
            )
        torch.manual_seed(0)
        with device:
            return _auto_class(config).from_config(config, dtype=dtype)


def _auto_class(config: Any) -> Any:
    """Some families, such as Mistral 3 and Qwen3-VL, have only a class that also takes images."""
    kind = type(config)
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _memory(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(torch.get_device_module(device).mem_get_info(device)[1])


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except AttnregError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load {what}: {describe(error)}") from error
