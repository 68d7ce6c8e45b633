"""The options that a plan is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from attnreg._errors import ConfigError
from attnreg._specs.device import Device
from attnreg._specs.dtypes import COMPUTE_DTYPES, ITEM_BYTES, dtype_name
from attnreg._specs.layers import KINDS
from attnreg._specs.modes import GraphMode
from attnreg._specs.validate import (
    check_count,
    check_counts,
    check_flag,
    check_strings,
    choose,
    normalize,
    use_plain_ints,
)

LIMITS = {
    "max_seqs": 2**16,
    "max_tokens": 2**20,
    "max_seq_len": 2**24,
    "page_size": 2**16,
    "tp": 2**12,
}
MAX_SPECULATIVE_TOKENS = 255
MAX_SIZES = 4096
DEFAULT_MAX_TOKENS = 2048
EVERY_GROUP = "*"

BackendNames: TypeAlias = str | Mapping[int | str, str] | tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Config:
    """What to plan for. Devices, modes and dtypes may also be given by name.

    Attributes:
        device: Detected unless given.
        dtype: The dtype of queries and outputs.
        kv_dtype: The dtype of the cache: `dtype` (also `"auto"`), or an fp8 type.
        mode: The graph mode asked for.
        backend: A backend's name for every group, or names by kind (`"sliding"`), by group
            index, and under `"*"` for the rest. The resolver chooses for any left out.
        prefill_backend: Likewise, for the steps that are not decodes.
        speculative_tokens: The most draft tokens that a decode step verifies for each request.
        tree_drafts: Whether a request's drafts may form a tree, given by `Batch.parents`.
        max_seqs: The most requests in a step.
        max_tokens: The most tokens in a step: by default 2048, or the largest decode if larger.
        max_seq_len: The most tokens in a request.
        page_size: Tokens a cache page. Chosen with the backends unless given.
        tp: Tensor-parallel ranks that the heads are divided between.
        piecewise: Whether piecewise graphs are allowed.
        compile: Whether the runner compiles the model.
        strict: Whether a downgrade is an error.
        lse: Whether the model may ask attention for its log-sum-exp.
        decode_sizes: Token counts to capture decode graphs at. Each is rounded up to whole
            requests, and the largest batch is added.
        ragged_sizes: Likewise for decodes in which some request brings fewer drafts. An engine
            that has no such steps can give an empty list, and save their capture.
        mixed_sizes: Token counts to capture the other graphs at. Larger steps run eagerly.
        variants: Names of forms of the forward pass that each need their own graphs.
        uncapturable: Names of the parts of the model that run through `attnreg.eagerly`. Any
            such part rules out full graphs.
    """

    device: Device = field(default_factory=Device.detect)
    dtype: str = "bfloat16"
    kv_dtype: str = "auto"
    mode: GraphMode = GraphMode.FULL_AND_PIECEWISE
    backend: BackendNames = ()
    prefill_backend: BackendNames = ()
    speculative_tokens: int = 0
    tree_drafts: bool = False
    max_seqs: int = 256
    max_tokens: int | None = None
    max_seq_len: int = 8192
    page_size: int | None = None
    tp: int = 1
    piecewise: bool = True
    compile: bool = False
    strict: bool = False
    lse: bool = False
    decode_sizes: Sequence[int] | None = None
    ragged_sizes: Sequence[int] | None = None
    mixed_sizes: Sequence[int] | None = None
    variants: Sequence[str] = ()
    uncapturable: Sequence[str] = ()

    def __post_init__(self) -> None:
        use_plain_ints(self)
        device = self.device
        dtype = dtype_name("dtype", self.dtype, COMPUTE_DTYPES)
        canonical = {
            "device": device if isinstance(device, Device) else Device.named(str(device)),
            "dtype": dtype,
            "kv_dtype": _kv_dtype(self.kv_dtype, dtype),
            "mode": GraphMode.parse(self.mode),
            "backend": _backend_names("backend", self.backend),
            "prefill_backend": _backend_names("prefill_backend", self.prefill_backend),
            "decode_sizes": _sizes("decode_sizes", self.decode_sizes),
            "ragged_sizes": _sizes("ragged_sizes", self.ragged_sizes, may_be_empty=True),
            "mixed_sizes": _sizes("mixed_sizes", self.mixed_sizes),
            "variants": tuple(dict.fromkeys(check_strings("variants", self.variants))),
            "uncapturable": check_strings("uncapturable", self.uncapturable),
        }
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        self._check_numbers()

    def _check_numbers(self) -> None:
        drafts = self.speculative_tokens
        check_count("speculative_tokens", drafts, least=0, most=MAX_SPECULATIVE_TOKENS)
        for name, most in LIMITS.items():
            value = getattr(self, name)
            if value is not None or name not in ("max_tokens", "page_size"):
                check_count(name, value, most=most)
        for name in ("tree_drafts", "piecewise", "compile", "strict", "lse"):
            check_flag(name, getattr(self, name))
        check_count("max_tokens", self.step_tokens, most=LIMITS["max_tokens"])
        if self.step_tokens < self.query_len:
            raise ConfigError(
                f"max_tokens={self.max_tokens} cannot hold one decode of 1 + {drafts} tokens"
            )

    @property
    def query_len(self) -> int:
        """Tokens a request in a decode step."""
        return 1 + self.speculative_tokens

    @property
    def step_tokens(self) -> int:
        """`max_tokens`, or its default."""
        return self.max_tokens or max(DEFAULT_MAX_TOKENS, self.max_seqs * self.query_len)

    @property
    def decode_tokens(self) -> int:
        """Tokens in the largest decode step."""
        return min(self.max_seqs, self.step_tokens // self.query_len) * self.query_len

    @property
    def ragged_tokens(self) -> int:
        """A bound on the tokens of a ragged decode, or 0 if there can be none."""
        most = min(self.max_seqs * self.query_len, self.step_tokens)
        return most if self.speculative_tokens else 0

    @property
    def fp8_kv(self) -> bool:
        """Whether the cache is quantised."""
        return self.kv_dtype != self.dtype


def _kv_dtype(kv_dtype: object, dtype: str) -> str:
    if kv_dtype is None or normalize(str(kv_dtype)) == "auto":
        return dtype
    name = dtype_name("kv_dtype", kv_dtype)
    if name != dtype and ITEM_BYTES[name] > 1:
        raise ConfigError(f"kv_dtype must be auto, the model's dtype ({dtype}) or fp8, not {name}")
    return name


def _backend_names(field: str, names: BackendNames | None) -> tuple[tuple[str, str], ...]:
    """Pairs of a group selector and a backend name, which unlike a mapping can be hashed."""
    try:
        by_group = {EVERY_GROUP: names} if isinstance(names, str) else dict(names or ())
        return tuple(
            (_selector(field, str(group)), normalize(name)) for group, name in by_group.items()
        )
    except ConfigError:
        raise
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(f"{field} must be a name or a mapping of names, not {names!r}") from None


def _selector(field: str, group: str) -> str:
    return group if group.isdecimal() else choose(f"{field} group", group, (*KINDS, EVERY_GROUP))


def _sizes(
    field: str, sizes: Sequence[int] | None, may_be_empty: bool = False
) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    if may_be_empty and isinstance(sizes, list | tuple) and not sizes:
        return ()
    return tuple(sorted(set(check_counts(field, sizes, most=MAX_SIZES))))
