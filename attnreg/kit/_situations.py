"""The situations that the kit checks and the support matrix tabulates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attnreg._specs.layers import Spec, StateSpec
from attnreg._specs.report import BackendInfo


@dataclass(frozen=True)
class Situation:
    """One change to a plain decode.

    Attributes:
        kind: The kind of layer; by default, the backend's main one.
        spec: Changes to an attention layer's spec.
        config: Changes to the config.
    """

    title: str
    kind: str | None = None
    spec: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)

    def layer(self, info: BackendInfo, specs: Mapping[str, Spec]) -> Spec | None:
        """The layer to ask a backend about, from one of each kind. `None` if there is no such."""
        spec = specs[self.kind or main_kind(info)]
        if isinstance(spec, StateSpec):
            return None if self.spec or "kv_dtype" in self.config else spec
        return replace(spec, **self.spec)


# The cap and the length are small, so that short contexts feel them.
SITUATIONS = {
    "decode": Situation("plain decode"),
    "speculative": Situation("speculative", config={"speculative_tokens": 3}),
    "sliding": Situation("sliding window", kind="sliding"),
    "chunked": Situation("chunked", kind="chunked"),
    "sinks": Situation("sinks", spec={"sinks": True}),
    "soft_cap": Situation("soft cap", spec={"soft_cap": 4.0}),
    "temperature": Situation("temperature", spec={"temperature_len": 8}),
    "fp8_kv": Situation("fp8 KV", config={"kv_dtype": "float8_e4m3fn"}),
    "mla": Situation("MLA", kind="mla"),
    "state": Situation("state", kind="state"),
}


def main_kind(info: BackendInfo) -> str:
    """The plainest kind of layer that a backend serves."""
    kinds = ("full", "mla", "sliding", "chunked", "state")
    return next((kind for kind in kinds if kind in info.kinds), "full")
