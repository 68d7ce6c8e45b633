"""What the words in a key's name say that it is about."""

import re

_LONGEST = 200  # characters; matching takes quadratic time


def _any_of(patterns: str) -> re.Pattern[str]:
    """Matches whole words, in a name whose words are in lower case and joined by `_`."""
    return re.compile(rf"(?<![^_])({'|'.join(patterns.split())})(?![^_])")


def _both(first: str, second: str) -> str:
    """In either order, and at most two words apart."""
    gap = "_([^_]+_){0,2}"
    return f"({first}){gap}({second}) ({second}){gap}({first})"


def words_of(key: str) -> str:
    """`attnConfig.kv-heads` as `attn_config_kv_heads`."""
    return "_".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", key[:_LONGEST])).lower()


_ATTENTION = r"attn|attns|attentions?"
_STATE = (
    r"mamba\d?|ssm|rnn|[xms]?lstm|lru|rwkv\d?|retnet|retention|hyena|delta_?net|delta_rule|gated_delta"
    r"|gdn|kda|gla|lightning|short_conv|sconv"
)
_KINDS = (
    rf"{_ATTENTION}|{_STATE}|linear|conv|recurrent|state|mixers?|hybrid|mla|softmax"
    r"|swa|sliding|window|windowed|chunked|local|global|full"
)
_PLACES = r"layers|layer_(ids?|idxs?)|every|interval|period|freq\w*|pattern|schedule|indices"

# Another part of the model, or how it was trained, stored or run. These outrank all other words.
ELSEWHERE = _any_of(r"""
    moe experts? router routed mlp ffn ff feed_?forward intermediate swiglu activations? residual
    attn_res sinkhorn decoder_sparse \w*norm ln rope rotary nope yarn theta vocab emb embed\w* ngram
    tokenizer lm_head pooler classifier summary task dense_layers? hidden_states? aux m?hc
    adapters? peft lora_(layers|targets?) pipeline [etp]p_plan
    vision visual vit image img video audio speech sound mm patch pixel projector resampler encoder
    mtp nextn draft eagle medusa speculative
    \w*drop dropout init initializer loss train\w* pretrain\w* finetun\w* optimizer lr scheduler
    warmup grad gradient checkpoint\w* recompute freeze frozen eval logging save distill\w* teacher
    dataset data seed generation beams? sampling penalty
    quant\w* compression_config fp8 dtype implementation impl backend fused fusion fsdp offload\w*
    version metadata comments? notes? license original auto_map context_window
""")

# The same layers run several times, or hold several attentions.
REPEATS = _any_of(rf"""
    loops? looped looping recurs\w+ recurrences? cycles passes visits repeats? repeated repetitions?
    iterations iters unroll\w* ponder\w* universal_transformer sub_?layers
    (recurrent|ut|depth|thinking|latent|inner|refinement)_(steps|depth|rounds)
    (layers?|blocks?|depth|stack)_(multiplier|reuse|duplication|replication|tying|sharing)
    (shared?|tied?|unique)_(layers|blocks) num_stacks
    ({_ATTENTION}|mixers?)_(\w+_)?per_(layer|block) (dual|double|twin)_({_ATTENTION})
""")

# Layers that read another's keys and values.
SHARING = _any_of(rf"""
    cla yoco cross_layer
    {_both(f"kv|key_value|cache|{_ATTENTION}", "share|shared|sharing|reuse|source")}
""")

# Which layers are of which kind.
LAYOUT = _any_of(rf"""
    {_both(_KINDS, _PLACES)} ({_KINDS})_(ratio|stride|types|list|layout) layers?_groups?
    (layers?|blocks?)_(pattern|schedule|layout|plan|map|order|kinds|types)
""")
# Settings for each layer, which a list of types does not replace.
OVERRIDES = _any_of(r"(layers?|blocks?)_(specs|configs|overrides) per_layer_config")

# At 1, these give every layer full attention.
FULL_INTERVAL = _any_of(rf"""
    ((full|global)_)?({_ATTENTION})_(layer_)?(every|interval|period|freq)\w* layer_group_size
""")

RECURRENT = _any_of(_STATE)
STATE = _any_of(rf"""
    {_STATE} linear_({_ATTENTION}) ({_ATTENTION}|mixer)_linear d_state state_(size|dim) recurrent
    conv(1d)?_(kernel|size|width|dim|cache)
""")
LATENT = _any_of(r"mla kv_(\w+_)?(rank|latent|lora) latent_(kv|attention|attn) (qk|v)_head_dim")

# What a query sees, and how it scores it.
MASKS = _any_of(rf"""
    windows? swa sliding alibi sinks? blocksparse bidirectional non_?causal mqa dilat\w+ landmarks?
    nsa dsa moba indexer mem_len memory_(tokens|slots|size) meta_tokens diff_v\d
    (sparse|local|cross|global|diff|differential|block|chunked|strided|relative)_({_ATTENTION})
    ({_ATTENTION}|mixer)_(type|kind|cls|variant|mode|span|sparsity|top_?k|hidden_size|chunk)
    top_?k_({_ATTENTION}) rel(ative)?_(pos\w*_)?bias softmax_type
    ({_ATTENTION}|softmax|qk|sm|query)_(logits?_)?(scal(e|ar|ing)|multiplier|cap|soft_?cap\w*)
    ({_ATTENTION})_temperature scale_qk kv_(stride|pool\w*|downsampl\w+)
    {_both(f"kv|{_ATTENTION}", "compress|compressed|compression")} compress_ratios?
""")

CAUSAL = _any_of(r"(?<!non_)(?<!for_)causal")

# Other names for a spec's fields.
SIZES = {
    "num_kv_heads": _any_of(r"(kv|key_value|key|value)_(n_)?(heads?$|groups) (query|gqa)_groups"),
    "num_heads": _any_of(rf"({_ATTENTION}|query|q|global|local)_heads"),
    "head_dim": _any_of(r"head_(dims?|size) (size|dim)_per_head (qk|key)_(dim|channels)"),
    "head_value_dim": _any_of(r"(v|value)_(dim|channels) d_v"),
}

# Values that switch a feature off, or name plain attention or a kernel for it.
PLAIN = _any_of(rf"""
    none false auto default standard vanilla softmax mha gqa eager sdpa torch
    (full|causal|flash|multi_?head|grouped_query)(_({_ATTENTION}))?(_\d)?
""")

# Too common to be worth a note, unless one of the above matches too.
COMMONPLACE = _any_of(r"""
    architectures model_type name path bias act eps epsilon tie tokens? ids? use_cache logits?
    (max|min)_length top_[kp] temperature do_sample return output topk first_k_dense n_group
    id2label label2id scoring seq_aux [etp]p ^hidden_size$
""")
