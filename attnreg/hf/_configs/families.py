"""What only a model's code tells, by `model_type`. All else is read from keys."""

from collections.abc import Callable

# Architectures whose `model_type` is, in transformers, that of a model with other layers.
MISLABELLED = ("Grok1ForCausalLM", "BailingMoeV2_5ForCausalLM")

# The starts of names, for `Keys.is_kin`.
TWO_ATTENTIONS = "longcat"  # in each layer
LAYER_GROUPS = "bailing"  # each group of layers ends with its one attention
SLIDING_FLAGS = "mimo"  # `hybrid_layer_pattern` has a 1 for each layer that slides

# Their classes turn the file's count of layers, and these keys, into a count of attentions.
RECOUNTED = {"dory": (), "hrm": ("H_cycles", "L_cycles", "L_bp_cycles")}

SINKS = ("gpt_oss", "granite_swa", "granitemoe_swa", "flint", "deepseek_v4", "hy_v4", "inkling2")
SINKS_WHEN_SLIDING = ("mimo_v2_flash",)
DOUBLE_KV_HEADS_WHEN_SLIDING = ("mimo_v2_flash",)
# They apply `sliding_window` to the layers that they list as plain attention.
ALWAYS_SLIDING = ("minimax", "recurrent_gemma")
# Where their config says so, image tokens see each other in the layers that slide.
SPANS_WHEN_SLIDING = ("gemma4", "gemma4_unified")
NO_SPANS = ("gemma3n", "llama4")  # their image tokens are causal
ALIBI = ("bloom",)
ALIBI_UNLESS_POSITIONED = ("baichuan",)
# Their keys are those of a recurrence that attnreg names, and their code does more.
OWN_RECURRENCE = ("zamba",)
ALWAYS_SILU = ("zamba2",)  # after the convolution; their `hidden_act` is the MLP's
ONLY_STATE = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm")

# The scale of the scores, from the head size.
SCALES: dict[str, Callable[[int], float]] = {
    **dict.fromkeys(("gemma3n", "gemma4", "gemma4_unified", "gpt_neo"), lambda _: 1.0),
    **dict.fromkeys(("zamba", "zamba2"), lambda head_dim: (head_dim / 2) ** -0.5),
    "inkling": lambda head_dim: 1 / head_dim,
}

NEEDS = {
    "cpmant": "a relative position bias",
    "diffllama": "differential attention",
    "prophetnet": "a relative position bias",
    "reformer": "hashed and local attention",
    "xlnet": "two-stream relative attention",
}
