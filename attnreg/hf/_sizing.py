"""The config and the cache size that follow from a model and, if it is known, its job."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from attnreg._errors import ConfigError, ModelError
from attnreg._resolver.plan import Plan
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.dtypes import dtype_name
from attnreg._specs.layers import StateSpec, group_layers
from attnreg._specs.validate import suggest
from attnreg.hf._adapter.model import AdaptedModel
from attnreg.hf._job import Job

_OPTIONS = [each.name for each in fields(Config) if each.name not in ("variants", "uncapturable")]
CPU_CACHE_BYTES = 2**31
DEFAULT_DRAFTS = 3
# Models of one tokenizer pad their embeddings differently, but by no more than this share.
_VOCABULARY_PADDING = 0.01


def make_config(model: AdaptedModel, options: Mapping[str, Any], job: Job | None) -> Config:
    """An option that is `None` counts as not given."""
    options = dict(options)
    if options.pop("no_piecewise", False):  # the flag's spelling
        options["piecewise"] = False
    for name in options:
        if name not in _OPTIONS:
            raise ConfigError(f"unknown option {name!r}; {suggest(name, _OPTIONS)}")
    given = {name: value for name, value in options.items() if value is not None}
    config = Config(**{"device": Device.detect(model.device), "dtype": model.dtype, **given})
    _check(config, model)

    length = _max_seq_len(config, model, job, is_given="max_seq_len" in given)
    config = replace(config, max_seq_len=length)
    if job is None:
        return config
    job.check_fits(length, f"max_seq_len is {length}")
    if "max_seqs" not in given:
        config = replace(config, max_seqs=max(1, min(len(job.prompts), config.max_seqs)))
    prefill = max(1, min(config.step_tokens, sum(map(len, job.prompts))))
    if "max_tokens" not in given:
        largest = max(prefill, config.decode_tokens, *config.mixed_sizes or ())
        config = replace(config, max_tokens=min(largest, config.step_tokens))
    shrinks = model.end_tokens or config.speculative_tokens or len(job.prompts) > config.max_seqs
    return _with_few_sizes(config, prefill, batch_shrinks=bool(shrinks))


def with_draft_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """The target's options. A draft model always brings all of its drafts."""
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("speculative_tokens") == 0:
        raise ConfigError("a draft model needs speculative_tokens of 1 or more")
    return {"speculative_tokens": DEFAULT_DRAFTS, "ragged_sizes": (), **given}


def draft_config(model: AdaptedModel, target: AdaptedModel, plan: Plan) -> Config:
    """A draft model shares the target's batches, page table and slots, and so its limits."""
    config, limit = plan.config, model.limit
    if model.device != target.device:
        raise ConfigError(f"the draft model is on {model.device}, and the model on {target.device}")
    if abs(model.vocab_size - target.vocab_size) > _VOCABULARY_PADDING * target.vocab_size:
        raise ModelError(
            f"the draft model has {model.vocab_size} token ids and the model {target.vocab_size}; "
            "they need one tokenizer"
        )
    if limit and limit.tokens < config.max_seq_len:
        raise ModelError(
            f"max_seq_len is {config.max_seq_len}, and the draft model runs up to {limit.tokens} "
            f"tokens: {limit.reason}"
        )
    # A state takes back drafts only if it holds them, and then single tokens are ragged decodes.
    has_state = any(isinstance(spec, StateSpec) for spec in group_layers(model.layers))
    requests = [size // config.query_len for size in plan.decode_sizes] or None
    return replace(
        config,
        dtype=dtype_name("dtype", model.dtype),
        kv_dtype=config.kv_dtype if config.fp8_kv else "auto",
        backend=(),
        prefill_backend=(),
        page_size=plan.page_size,
        tree_drafts=False,
        speculative_tokens=config.speculative_tokens * has_state,
        decode_sizes=[config.decode_tokens] if has_state else requests,
        ragged_sizes=requests,
    )


def default_pages(plan: Plan, device: torch.device, job: Job | None, models: int) -> int:
    """Pages for the largest batch, within half the free memory, but always for one request.

    The `models` share that memory equally: a draft model's pages may be as large as its target's.
    """
    config = plan.config
    lengths = [config.max_seq_len] * config.max_seqs
    if job and job.prompts:
        lengths = sorted(job.lengths, reverse=True)[: config.max_seqs]
    pages = [-(-(length + config.speculative_tokens) // plan.page_size) for length in lengths]
    budget = CPU_CACHE_BYTES
    if device.type != "cpu":
        free, _ = torch.get_device_module(device).mem_get_info(device)
        budget = (free - config.max_seqs * plan.bytes_per_slot) // 2
    return max(pages[0], min(sum(pages), budget // max(1, models * plan.bytes_per_page)))


def _check(config: Config, model: AdaptedModel) -> None:
    if config.tp > 1:
        raise ConfigError(f"tp={config.tp} needs several processes, and an engine runs in one")
    if config.dtype != (dtype := dtype_name("dtype", model.dtype)):
        raise ConfigError(f"dtype is {config.dtype}, and the model is in {dtype}")


def _max_seq_len(config: Config, model: AdaptedModel, job: Job | None, *, is_given: bool) -> int:
    length = config.max_seq_len
    if job and not is_given:
        length = max(job.lengths, default=1) + config.speculative_tokens
    if model.limit is None:
        return length
    cause = f"{model.name} runs up to {model.limit.tokens} tokens: {model.limit.reason}"
    if job:
        job.check_fits(model.limit.tokens, cause)
    elif is_given and length > model.limit.tokens:
        raise ModelError(f"max_seq_len is {length}, and {cause}")
    return min(length, model.limit.tokens)


def _with_few_sizes(config: Config, prefill: int, *, batch_shrinks: bool) -> Config:
    """Graphs that serve one job must repay their capture within it."""
    # On an accelerator, steps below these sizes all take about the same time.
    decode, mixed = (1, 8) if config.device.platform == "cpu" else (16, 512)
    decode = decode if batch_shrinks else config.decode_tokens
    return replace(
        config,
        decode_sizes=config.decode_sizes or _quarters(config.decode_tokens, decode),
        mixed_sizes=config.mixed_sizes or _quarters(prefill, mixed),
    )


def _quarters(largest: int, least: int) -> list[int]:
    sizes = [largest]
    while sizes[-1] // 4 >= least:
        sizes.append(sizes[-1] // 4)
    return sizes
