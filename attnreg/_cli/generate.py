"""`attnreg generate`."""

import os
import re
import warnings
from typing import Annotated, Any

import typer

from attnreg._cli.options import (
    Json,
    MeasurementsFile,
    check_before_model,
    read_measurements,
    with_config_options,
)
from attnreg._cli.output import note, quietly, show, show_json
from attnreg._errors import AttnregWarning, ConfigError, ModelError
from attnreg._registry.registry import Registry
from attnreg._specs.config import Config
from attnreg._specs.device import find_here
from attnreg._specs.validate import check_count


@with_config_options
def generate(
    model: Annotated[
        str, typer.Argument(help="A hub id, a folder or, with --random-weights, a JSON config.")
    ],
    prompts: Annotated[list[str], typer.Argument(help="Texts to continue.")],
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to add to each.")] = 32,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put each prompt in the model's chat template.")
    ] = False,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Load no weights, only the model's shape.")
    ] = False,
    draft_model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A smaller model of the same tokenizer, to draft with."),
    ] = None,
    measurements: MeasurementsFile = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run a model through its plan, greedily. Limits that are not given follow from the prompts."""
    with quietly():
        _check_options(max_new_tokens, options)
        measured = read_measurements(measurements)
        loaded, tokenizer = _load(model, random_weights, options)
        if draft_model is not None:
            drafter, its_tokenizer = _load(draft_model, random_weights, options)
            if tokenizer and its_tokenizer and tokenizer.get_vocab() != its_tokenizer.get_vocab():
                note("warning", f"{draft_model} has other tokens than {model}, so drafts may miss")
            options["draft_model"] = drafter
        token_ids = [_encode(prompt, loaded, tokenizer, chat) for prompt in prompts]

        from attnreg import hf

        result = hf.generate(
            loaded, token_ids, max_new_tokens=max_new_tokens, measurements=measured, **options
        )
    texts = [_decode(ids, tokenizer) for ids in result.token_ids]
    plan = result.plan
    if as_json:
        record = {"mode": plan.mode, "token_ids": result.token_ids, "steps": result.steps}
        drafts = {"drafted": result.drafted, "accepted": result.accepted}
        show_json({**record, **drafts, "backends": list(plan.workspaces), "texts": texts})
        return
    joint = "\n" if chat or tokenizer is None else ""
    for prompt, text in zip(prompts, texts, strict=True):
        show(f"{prompt}{joint}{text}\n")
    steps = ", ".join(f"{count} {mode}" for mode, count in result.steps.items())
    how = ", chosen by measurement," * any(group.measured for group in plan.groups)
    show(f"{plan.mode} with {', '.join(plan.workspaces)}{how} on {plan.config.device.name}")
    show(f"steps: {steps}")
    if plan.config.speculative_tokens:
        show(f"drafts: {result.accepted} of {result.drafted} accepted")


def _check_options(max_new_tokens: int, options: dict[str, Any]) -> None:
    """Loading takes long, so first refuse what is wrong whatever the model. Settles the device."""
    check_count("max_new_tokens", max_new_tokens, least=0)
    config = check_before_model(options, Registry.discover())
    if config.tp > 1:
        raise ConfigError(f"--tp {config.tp} needs several processes, and generate runs in one")
    options["device"] = find_here(config.device, "--device is")


def _load(name: str, random_weights: bool, options: dict[str, Any]) -> tuple[Any, Any]:
    import torch

    from attnreg.hf._configs import read_config

    found = read_config(name)
    if found.unread:
        raise ModelError(
            f"{name} has keys that may change its layers, and that neither attnreg nor "
            f"transformers reads: {', '.join(found.unread)}. Remove any that the model ignores"
        )
    if not random_weights and os.path.isfile(os.path.expanduser(name)):
        raise ModelError(f"{name} is only a config; name its folder, or pass --random-weights")

    from attnreg.hf._loading import load_model, load_tokenizer, random_model

    device = torch.device(options["device"].torch_device)
    half = "float16" if found.dtype == "float16" else "bfloat16"
    config = Config(**{"dtype": "float32" if device.type == "cpu" else half, **options})
    if found.kv_cache:
        # The engine would say it only after loading, and sees no file but the config.
        notice = found.kv_cache.notice(config.kv_dtype)
        note("note", notice)
        warnings.filterwarnings("ignore", re.escape(notice), AttnregWarning)
    dtype = getattr(torch, config.dtype)
    tokenizer = load_tokenizer(name)
    if tokenizer is None:
        note(
            "note", "there is no tokenizer, so each byte of a prompt is a token, and ids are shown"
        )
    return (random_model if random_weights else load_model)(name, device, dtype), tokenizer


def _encode(prompt: str, model: Any, tokenizer: Any, chat: bool) -> list[int]:
    if chat and not (tokenizer and tokenizer.chat_template):
        raise ConfigError("--chat needs a tokenizer with a chat template")
    if tokenizer is None:
        vocab_size = model.config.get_text_config().vocab_size
        return [byte % vocab_size for byte in os.fsencode(prompt)]
    prompt = os.fsencode(prompt).decode(errors="replace")
    if not chat:
        return list(tokenizer.encode(prompt))
    turn = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))


def _decode(token_ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, token_ids))
    return str(tokenizer.decode(token_ids, skip_special_tokens=True))
