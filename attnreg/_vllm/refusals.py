"""What no backend can be given through the bridge. Each is refused at start-up, by name."""

from collections.abc import Mapping

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from attnreg import ModelError

# The others' drafters attend in both directions, or write slots that their lengths do not imply.
_DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix", "eagle", "eagle3", "mtp")


def refuse(is_used: Mapping[str, bool]) -> None:
    """Raise for every feature that is in use."""
    if features := [feature for feature, used in is_used.items() if used]:
        raise ModelError(
            f"attnreg's backends in vLLM do not support {'; '.join(features)}. "
            "Choose one of vLLM's own with --attention-backend."
        )


def check_engine(config: VllmConfig) -> None:
    drafting = config.speculative_config
    method = drafting and drafting.method
    refuse(
        {
            f"speculative decoding by {method}": method not in (None, *_DRAFT_METHODS),
            "several MTP modules": bool(drafting) and drafting.use_multi_module_mtp(),
            "microbatching (dual batch overlap)": config.parallel_config.use_ubatching,
            "diffusion models": config.model_config.is_diffusion,
        }
    )


def check_layer(layer: Attention) -> None:
    """vLLM's other kinds of layer rewrite a step's metadata on its way to the backend."""
    refuse({f"{type(layer).__name__} layers": type(layer) is not Attention})
    refuse({"values of another head size than keys": layer.head_size_v != layer.head_size})
