"""Naming the settings that come with a model, and that an engine does not apply."""

import reprlib
import warnings
from typing import Any

from attnreg._errors import AttnregWarning
from attnreg._specs.config import Config
from attnreg.hf._adapter.modules import is_compiled
from attnreg.hf._configs import ModelConfig

# A setting that is in neither table is named, so one that transformers adds later is too.
_HARMLESS = {
    "applied, or overruled by the call": "eos_token_id max_length max_new_tokens",
    "for prompts that are empty or padded": "bos_token_id decoder_start_token_id pad_token_id",
    "for do_sample": "epsilon_cutoff eta_cutoff min_p temperature top_h top_k top_p typical_p",
    "for num_beams": "diversity_penalty early_stopping length_penalty num_beam_groups",
    "for speed": """cache_config compile_config continuous_batching_config disable_compile
        low_memory max_cache_len prefill_chunk_size use_cache""",
    "for drafts": """assistant_confidence_threshold assistant_early_exit assistant_lookbehind
        is_assistant max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
        prompt_lookup_num_tokens speculation_type target_lookbehind use_mtp""",
    "for other outputs": """output_attentions output_hidden_states output_logits output_scores
        renormalize_logits return_dict_in_generate""",
    "a record": "transformers_version",
}
_HARMLESS_NAMES = {name for names in _HARMLESS.values() for name in names.split()}
# The values at which a setting does nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "cache_implementation": (
        *("dynamic", "hybrid", "hybrid_chunked", "paged", "sliding_window", "static"),
        *("offloaded", "offloaded_hybrid", "offloaded_hybrid_chunked", "offloaded_static"),
    ),
    "do_sample": (False,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "repetition_penalty": (1,),
    "token_healing": (False,),
}


def warn_of_generation_config(generation_config: Any) -> None:
    """Warn of each setting under which transformers' `generate` may give other tokens."""
    dropped = [
        f"{name}={reprlib.repr(value)}"
        for name, value in vars(generation_config).items()
        if not (name.startswith("_") or name in _HARMLESS_NAMES or _is_neutral(name, value))
    ]
    if dropped:
        message = (
            f"decoding is greedy, and leaves out {', '.join(dropped)} from the model's "
            "generation config, so the tokens may differ from those of transformers' generate"
        )
        warnings.warn(message, AttnregWarning, stacklevel=3)


def warn_of_model_settings(model: Any, declared: ModelConfig, config: Config) -> None:
    """Warn if `config` does not run the model in the way that it was prepared for."""
    if declared.kv_cache:
        warnings.warn(declared.kv_cache.notice(config.kv_dtype), AttnregWarning, stacklevel=4)
    if is_compiled(model) and not config.compile:
        message = (
            "the model's own torch.compile is left out, as graphs are captured from its plain "
            "code; pass compile=True to have that compiled"
        )
        warnings.warn(message, AttnregWarning, stacklevel=4)


def _is_neutral(name: str, value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or value in _NEUTRAL.get(name, ())
