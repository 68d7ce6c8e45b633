"""The situations that the kit checks and the support matrix tabulates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attnreg._specs.config import Config
from attnreg._specs.layers import Indexer, Spec, StateSpec
from attnreg._specs.report import BackendInfo


@dataclass(frozen=True)
class Situation:
    """One change to a plain decode.

    Attributes:
        kind: The kind of layer; by default, the backend's main one.
        recurrence: For a state layer that names one, its key among the specs.
        spec: Changes to an attention layer's spec.
        config: Changes to the config.
        fallback: For a feature that a plan can do without: what a backend that lacks it does.
    """

    title: str
    kind: str | None = None
    recurrence: str | None = None
    spec: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    fallback: str = ""

    def layer(self, info: BackendInfo, specs: Mapping[str, Spec]) -> Spec | None:
        """The layer to ask a backend about, from one of each kind. `None` if there is no such."""
        spec = specs[self.recurrence or self.kind or main_layer(info)]
        if isinstance(spec, StateSpec):
            if self.recurrence and self.recurrence not in listed_recurrences(info):
                return None
            is_attentions = (
                self.spec or self.fallback or {"kv_dtype", "lse", "tree_drafts"} & {*self.config}
            )
            return None if is_attentions else spec
        if spec.latent and {"alibi", "v_head_dim"} & {*self.spec}:
            return None
        return replace(spec, **self.spec)


RECURRENCES = {
    "mamba2": "Mamba-2",
    "gated_delta": "gated delta rule",
    "channel_decay": "gated delta rule by channel",
    "mamba1": "Mamba-1",
    "causal_conv": "convolution",
}
"""Titles, by the feature that a backend lists."""
DRAFTS = {"speculative_tokens": 3}
_INDEXER = Indexer(num_heads=16, head_dim=128, top_k=20)

# The cap, the length and the top-k are small, so that short contexts feel them.
SITUATIONS = {
    "decode": Situation("plain decode"),
    "speculative": Situation("speculative", config=DRAFTS),
    "tree_drafts": Situation("trees", config={**DRAFTS, "tree_drafts": True}),
    "sliding": Situation("sliding window", kind="sliding"),
    "chunked": Situation("chunked", kind="chunked"),
    "sinks": Situation("sinks", spec={"sinks": True}),
    "soft_cap": Situation("soft cap", spec={"soft_cap": 4.0}),
    "temperature": Situation("temperature", spec={"temperature_len": 8}),
    "fp8_kv": Situation("fp8 KV", config={"kv_dtype": "float8_e4m3fn"}),
    "mla": Situation("MLA", kind="mla"),
    "expanded_latent": Situation("expanded MLA prompts", "mla", fallback="prompts run absorbed"),
    "indexer": Situation("sparse MLA", "mla", spec={"indexer": _INDEXER}),
    "lse": Situation("log-sum-exp", config={"lse": True}),
    "value_width": Situation("narrower values", spec={"head_dim": 192, "v_head_dim": 128}),
    "shared_kv": Situation("shared cache", fallback="each layer keeps a copy"),
    "alibi": Situation("ALiBi", spec={"alibi": True}),
    "spans": Situation("spans", spec={"spans": True}),
    "state": Situation("state", kind="state"),
    **{name: Situation(title, "state", name) for name, title in RECURRENCES.items()},
    **{
        f"{name}_speculative": Situation(f"speculative {title}", "state", name, config=DRAFTS)
        for name, title in RECURRENCES.items()
    },
}


def situation_of(info: BackendInfo, spec: Spec, config: Config) -> str:
    """The situation that a layer and a config come closest to."""
    if isinstance(spec, StateSpec):
        name = spec.recurrence.features[-1] if spec.recurrence else "state"
        if name != main_layer(info):
            return f"{name}_speculative" if spec.drafts else name
    else:
        traits = [spec.kind] * (spec.kind != main_kind(info))
        traits += [*spec.features, *["fp8_kv"] * config.fp8_kv]
        traits += ["tree_drafts"] * config.tree_drafts
        if known := [name for name in traits if name in SITUATIONS]:
            return known[-1]
    return "speculative" if config.speculative_tokens else "decode"


def main_layer(info: BackendInfo) -> str:
    """The key among the specs of the plainest layer that a backend serves."""
    if main_kind(info) == "state" and not info.runs_mixers:
        return next(iter(listed_recurrences(info)), "state")
    return main_kind(info)


def listed_recurrences(info: BackendInfo) -> list[str]:
    return [name for name in RECURRENCES if name in info.features]


def main_kind(info: BackendInfo) -> str:
    """The plainest kind of layer that a backend serves."""
    kinds = ("full", "mla", "sliding", "chunked", "state")
    return next((kind for kind in kinds if kind in info.kinds), "full")
