"""Element types by their names in torch, so that planning needs no torch."""

from collections.abc import Collection

from attnreg._specs.validate import choose, normalize

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
COMPUTE_DTYPES = ("float32", "float16", "bfloat16")

_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "e4m3": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "float8_e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "fp8_e5m2": "float8_e5m2",
}


def dtype_name(field: str, dtype: object, known: Collection[str] = tuple(ITEM_BYTES)) -> str:
    """The canonical name of a `torch.dtype`, or of any usual spelling of one."""
    name = normalize(str(dtype)).removeprefix("torch.")
    return choose(field, _ALIASES.get(name, name), known)
