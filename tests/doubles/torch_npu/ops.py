"""FIA in its paged TND form, and the KV write. Keywords and defaults are the real ones."""

import itertools
import math
import weakref
from dataclasses import dataclass

import torch

import attnreg
from tests.doubles.torch_npu.npu import require, state

UNLIMITED = 2147483647
_masks_checked = weakref.WeakSet()


@dataclass(eq=False)
class Call:
    """One issued call, checked, with its own copies of the host lists."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    atten_mask: torch.Tensor = None
    actual_seq_lengths: list = None
    actual_seq_lengths_kv: list = None
    block_table: torch.Tensor = None
    num_heads: int = 1
    scale: float = 1.0
    pre_tokens: int = UNLIMITED
    next_tokens: int = UNLIMITED
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    sparse_mode: int = 0
    block_size: int = 0

    def __post_init__(self):
        self.num_key_value_heads = self.num_key_value_heads or self.num_heads
        self._check_tensors()
        self._copy_and_check_lengths()
        require(self.sparse_mode in (3, 4), "causal attention is sparse_mode 3 or 4")
        require(self.sparse_mode == 3 or self.next_tokens == 0, "a window needs next_tokens=0")
        require(self.atten_mask is not None, "sparse modes 3 and 4 need atten_mask")
        attnreg.opaque(_check_mask, self.atten_mask)

    def _check_tensors(self):
        query, key, value = self.query, self.key, self.value
        heads, kv_heads, dim = self.num_heads, self.num_key_value_heads, query.shape[-1]
        require(self.input_layout == "TND" and query.shape[1:] == (heads, dim), "query is not TND")
        require(query.dtype in (torch.float16, torch.bfloat16), "the dtype is not 16-bit")
        require(query.dtype == key.dtype == value.dtype, "query, key and value differ in dtype")
        require(all(t.is_contiguous() for t in (query, key, value)), "a tensor is not contiguous")
        require(dim <= 256 and dim % 16 == 0, "the head size is not a multiple of 16 up to 256")
        require(not state.head_sizes or dim in state.head_sizes, "TND does not take this head size")
        require(heads <= min(256, 64 * kv_heads) and heads % kv_heads == 0, "bad head counts")
        require(kv_heads * dim <= 65535 and key.numel() < 2**31, "the cache is too large")
        require(len(query) <= 65536, "there are more than 65536 tokens")
        require(self.block_size == 128, "block_size is not 128")
        page = (128, kv_heads * dim)
        require(key.shape[1:] == value.shape[1:] == page, "the cache is not [blocks, 128, Hkv*D]")

    def _copy_and_check_lengths(self):
        ends, lengths, table = self.actual_seq_lengths, self.actual_seq_lengths_kv, self.block_table
        for each in (ends, lengths):
            on_host = isinstance(each, list | tuple) and all(type(n) is int for n in each)
            require(on_host, "lengths must be lists of ints on the host")
        self.actual_seq_lengths, self.actual_seq_lengths_kv = list(ends), list(lengths)
        require(table is not None and (table.dtype, table.dim()) == (torch.int32, 2), "bad table")
        require(table.is_contiguous(), "the table is not contiguous")
        require(0 < len(ends) == len(lengths) == len(table) <= 4096, "B differs (error 561002)")
        require(ends[-1] == len(self.query), "the last offset is not T")
        for (start, end), length in zip(itertools.pairwise([0, *ends]), lengths, strict=True):
            require(start <= end, "the offsets decrease")
            require(length == 0 or length >= end - start, "a KV length is below its query's")
            require(length <= table.shape[1] * self.block_size, "a KV length exceeds the table")
            require(end - start != 1 or length <= 262144, "a decode's context is past 262144")
        listed = sum(-(-length // self.block_size) for length in lengths)
        require(listed <= len(self.key), "the requests list more blocks than the cache has")

    @property
    def workspace_bytes(self):
        return 4096 + 4 * self.query.numel()

    def bind(self, output, workspace=None):
        like_query = (output.shape, output.dtype) == (self.query.shape, self.query.dtype)
        require(like_query and output.is_contiguous(), "the output is not like the query")
        self.output, self.workspace = output, workspace
        self.addresses = [t is not None and t.data_ptr() for t in (self.query, output, workspace)]
        return self

    def run(self):
        self.output.fill_(math.nan)
        if state.capturing:
            return
        if self.workspace is not None:
            self.workspace.fill_(0xFF)
        spans = itertools.pairwise([0, *self.actual_seq_lengths])
        for (start, end), length, blocks in zip(
            spans, self.actual_seq_lengths_kv, self.block_table, strict=True
        ):
            if length and end > start:
                self.output[start:end] = self._attend(self.query[start:end], blocks, length)

    def _attend(self, query, blocks, length):
        blocks = blocks[: -(-length // self.block_size)]
        require(blocks.min() >= 0 and blocks.max() < len(self.key), "a block id is out of range")
        key, value = (
            cache[blocks].view(-1, self.num_key_value_heads, query.shape[-1])[:length]
            for cache in (self.key, self.value)
        )
        behind = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
        visible = (behind >= 0) & (behind <= (self.pre_tokens if self.sparse_mode == 4 else length))
        output = torch.nn.functional.scaled_dot_product_attention(
            *(each.float().transpose(0, 1) for each in (query, key, value)),
            attn_mask=visible,
            scale=self.scale,
            enable_gqa=True,
        )
        return output.transpose(0, 1)


def _check_mask(mask):
    if mask.untyped_storage() not in _masks_checked:
        require(mask.dtype in (torch.int8, torch.uint8, torch.bool), "the mask's dtype is wrong")
        hidden = torch.ones(2048, 2048, dtype=mask.dtype).triu(1)
        require(torch.equal(mask, hidden), "the mask is not 2048 x 2048 with 1 above the diagonal")
        _masks_checked.add(mask.untyped_storage())


def npu_fused_infer_attention_score(query, key, value, **options):
    require(not state.section, "a task group or an update needs the .out form")
    call = Call(query, key, value, **options).bind(torch.empty_like(query))
    attnreg.opaque(call.run)
    return call.output, query.new_empty(1)


def _out(query, key, value, *, out, workspace=None, **options):
    output, lse = out
    require((lse.numel(), lse.dtype) == (1, query.dtype), "lse is not one element like the query")
    call = Call(query, key, value, **options).bind(output, workspace)
    if state.section:
        enough = workspace is not None and workspace.nbytes >= call.workspace_bytes
        require(enough, "a task needs a workspace as large as the helper's")
        state.section.calls.append(call)
    else:
        attnreg.opaque(call.run)
    return output, lse


npu_fused_infer_attention_score.out = _out


def _npu_fused_infer_attention_score_get_max_workspace(query, key, value, **options):
    return torch.empty(Call(query, key, value, **options).workspace_bytes, dtype=torch.uint8)


def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    tensors = (key, value, key_cache, value_cache)
    require(cache_mode in ("Norm", None), f"cache_mode {cache_mode} is another memory layout")
    require(all(t.is_contiguous() and t.dtype == key.dtype for t in tensors), "bad KV tensors")
    rows = {key.shape[1:], value.shape[1:], key_cache.shape[2:], value_cache.shape[2:]}
    require(key.dim() == 3 and len(rows) == 1, "the caches are not [blocks, block_size, Hkv, D]")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots are not int32 or int64")
    require(slot_mapping.shape == key.shape[:1], "there is not one slot a token")
    attnreg.opaque(_scatter, *tensors, slot_mapping)


def _scatter(key, value, key_cache, value_cache, slots):
    if state.capturing:
        return
    kept = slots >= 0
    slots = slots[kept]
    require(len(slots.unique()) == len(slots), "slots repeat")
    require((slots < key_cache.shape[:2].numel()).all(), "a slot is out of range")
    key_cache.flatten(0, 1)[slots] = key[kept]
    value_cache.flatten(0, 1)[slots] = value[kept]
