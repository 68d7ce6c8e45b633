"""The TRTLLM functions: TRTLLM-gen on SM10x, and XQA on SM90 and SM12x."""

import numpy as np
import torch

from attnreg import opaque
from tests.doubles.flashinfer.kernels import (
    Scores,
    attend,
    attend_ragged,
    machine,
    require,
    require_aligned,
    require_int32,
)

SEMAPHORE_BYTES = 8 * 2**20


def trtllm_batch_decode_with_kv_cache(
    query,
    kv_cache,
    workspace_buffer,
    block_tables,
    seq_lens,
    max_seq_len,
    bmm1_scale=1.0,
    bmm2_scale=1.0,
    window_left=-1,
    out=None,
    *,
    sinks=None,
    kv_layout="HND",
    backend="auto",
    q_len_per_req=1,
    mask=None,
    max_q_len=None,
    cum_seq_lens_q=None,
    lse=None,
    multi_ctas_kv_counter_buffer=None,
):
    keys, values = _unpack(kv_cache, kv_layout)
    if backend == "auto":
        backend = "trtllm-gen" if machine.capability // 10 == 10 else "xqa"
    if q_len_per_req is not None:
        require(len(query) % q_len_per_req == 0, "tokens are a multiple of q_len_per_req")
        max_q_len, cum_seq_lens_q = q_len_per_req, range(0, len(query) + 1, q_len_per_req)
    scores = Scores(bmm1_scale, bmm2_scale, window_left, sinks=sinks, lse=lse)
    batch = (query, keys, values, out, block_tables, seq_lens, cum_seq_lens_q, scores)
    if backend == "xqa":
        opaque(_xqa, batch, workspace_buffer, q_len_per_req, mask)
    else:
        mixed = (query.dtype, keys.dtype) == (torch.bfloat16, torch.float8_e4m3fn)
        require(mixed or query.dtype == keys.dtype, "there is a kernel for these dtypes")
        limits = (max_q_len, max_seq_len)
        opaque(_gen, "decode", batch, limits, workspace_buffer, multi_ctas_kv_counter_buffer)
    return out


def trtllm_batch_context_with_kv_cache(
    query,
    kv_cache,
    workspace_buffer,
    block_tables,
    seq_lens,
    max_q_len,
    max_kv_len,
    bmm1_scale,
    bmm2_scale,
    batch_size,
    cum_seq_lens_q,
    cum_seq_lens_kv,
    window_left=-1,
    out=None,
    *,
    kv_layout="HND",
    sinks=None,
    causal=True,
    lse=None,
    multi_ctas_kv_counter_buffer=None,
    backend="trtllm-gen",
):
    keys, values = _unpack(kv_cache, kv_layout)
    require(backend == "trtllm-gen", "the context kernels are TRTLLM-gen's")
    require(query.dtype == keys.dtype, "the context kernels take one dtype")
    require(batch_size == len(seq_lens), "batch_size counts the requests")
    require_int32(cum_seq_lens_q=cum_seq_lens_q, cum_seq_lens_kv=cum_seq_lens_kv)
    opaque(_check_token_starts, cum_seq_lens_kv, seq_lens)
    scores = Scores(bmm1_scale, bmm2_scale, window_left, sinks=sinks, lse=lse, causal=causal)
    batch = (query, keys, values, out, block_tables, seq_lens, cum_seq_lens_q, scores)
    limits = (max_q_len, max_kv_len)
    opaque(_gen, "context", batch, limits, workspace_buffer, multi_ctas_kv_counter_buffer)
    return out


def trtllm_batch_decode_with_kv_cache_mla(
    query,
    kv_cache,
    workspace_buffer,
    qk_nope_head_dim,
    kv_lora_rank,
    qk_rope_head_dim,
    block_tables,
    seq_lens,
    max_seq_len,
    *,
    out=None,
    bmm1_scale=1.0,
    bmm2_scale=1.0,
    backend="auto",
    cum_seq_lens_q=None,
    max_q_len=None,
    lse=None,
    return_lse=False,
    multi_ctas_kv_counter_buffer=None,
):
    require(backend == "trtllm-gen", "the backend is named, since auto may pick other kernels")
    require((kv_lora_rank, qk_rope_head_dim) in ((512, 64), (256, 64)), "the widths have a kernel")
    require(kv_cache.shape[1:] in ((32, query.shape[-1]), (64, query.shape[-1])), "pages of 32, 64")
    require(query.shape[-1] == kv_lora_rank + qk_rope_head_dim, "the query is rank + rope wide")
    require(query.shape[-2] in (*range(1, 65), 128), "there are up to 64 heads, or 128")
    require(query.dtype == kv_cache.dtype and out.dtype == torch.bfloat16, "dtypes have a kernel")
    require(out.shape == (*query.shape[:-1], kv_lora_rank), "out has the query's rows")
    rows = out
    if cum_seq_lens_q is None:
        require(query.dim() == 4 and max_q_len is None, "a uniform query is [B, q_len, H, D]")
        max_q_len, query, rows = query.shape[1], query.flatten(0, 1), out.flatten(0, 1)
        cum_seq_lens_q = range(0, len(query) + 1, max_q_len)
    else:
        require(query.dim() == 3, "a ragged query is [tokens, H, D]")
        require(max_q_len is not None, "max_q_len is given, or the offsets are read back")
        require_int32(cum_seq_lens_q=cum_seq_lens_q)
    keys, scores = kv_cache[:, :, None], Scores(bmm1_scale, bmm2_scale, lse=lse)
    values = keys[..., :kv_lora_rank]
    batch = (query, keys, values, rows, block_tables, seq_lens, cum_seq_lens_q, scores)
    limits = (max_q_len, max_seq_len)
    opaque(_gen, "mla", batch, limits, workspace_buffer, multi_ctas_kv_counter_buffer)
    return out


def trtllm_ragged_attention_deepseek(
    query,
    key,
    value,
    workspace_buffer,
    seq_lens,
    max_q_len,
    max_kv_len,
    bmm1_scale,
    bmm2_scale,
    o_sf_scale,
    batch_size,
    window_left,
    cum_seq_lens_q,
    cum_seq_lens_kv,
    enable_pdl,
    is_causal,
    return_lse,
    *,
    out=None,
    lse=None,
):
    require(machine.capability in (100, 103, 107), "TRTLLM-gen runs on SM10x")
    require_int32(seq_lens=seq_lens, cum_seq_lens_q=cum_seq_lens_q, cum_seq_lens_kv=cum_seq_lens_kv)
    require(query.is_contiguous() and out.is_contiguous(), "the query and out are contiguous")
    require(batch_size == len(seq_lens) == len(cum_seq_lens_q) - 1, "batch_size counts requests")
    require(return_lse == (lse is not None), "lse is given, or each launch allocates it")
    scores = Scores(bmm1_scale, bmm2_scale, window_left, causal=is_causal, lse=lse)
    lengths = (seq_lens, cum_seq_lens_q, cum_seq_lens_kv, max_q_len, max_kv_len)
    opaque(_ragged, (query, key, value, out), lengths, scores, workspace_buffer)
    return out


def _ragged(tensors, lengths, scores, workspace):
    seq_lens, starts, key_starts, max_q_len, max_kv_len = lengths
    _check_token_starts(key_starts, seq_lens)
    require(min(starts.diff().min(), seq_lens.min()) > 0, "no sequence is empty")
    require(starts.diff().max() <= max_q_len and seq_lens.max() <= max_kv_len, "bounds hold")
    _use_statistics(workspace, scores, tensors[0].shape[1], len(seq_lens), max_q_len)
    machine.launches.append("trtllm-gen ragged")
    attend_ragged(*tensors, starts, key_starts, scores)


def _use_statistics(workspace, scores, heads, requests, max_q_len):
    if scores.lse is not None:
        size = 8 * heads * requests * -(-max_q_len // 256) * 256 + 2**20
        require(size <= len(workspace), "the softmax's statistics fit the workspace")
        workspace[:size].fill_(0xFF)


def _unpack(kv_cache, layout):
    require(isinstance(kv_cache, tuple), "keys and values come as a tuple")
    keys, values = (each.transpose(1, 2) if layout == "HND" else each for each in kv_cache)
    require(keys.stride() == values.stride(), "keys and values have the same strides")
    require(keys.shape[1] in (16, 32, 64, 128), "the page size has a kernel")
    require(keys.shape[3] in (64, 128, 256), "the head size has a kernel")
    return keys, values


def _check_token_starts(starts, seq_lens):
    require(starts.tolist() == [0, *seq_lens.cumsum(0).tolist()], "cum_seq_lens_kv sums seq_lens")


def _gen(name, batch, limits, workspace, counters):
    query, *_, seq_lens, starts, scores = batch
    max_q_len, max_seq_len = limits
    require(machine.capability in (100, 103, 107), "TRTLLM-gen runs on SM10x")
    require(np.diff(list(map(int, starts))).max() <= max_q_len, "no query is past max_q_len")
    require(seq_lens.max() <= max_seq_len, "no length is past the max_seq_len of the launch")
    require(counters is not None, "counters are given, or each launch allocates them")
    needed = 4 * -(-max(len(seq_lens) * query.shape[1], machine.sms) // 8) * 8
    require(counters.nbytes >= needed and counters.data_ptr() % 16 == 0, "the counters fit")
    workspace[: 2**16].fill_(0xFF)
    _use_statistics(workspace, scores, query.shape[1], len(seq_lens), max_q_len)
    require(not counters.any(), "the counters are zero, and apart from the scratch")
    if max_seq_len <= scores.window_left + 1:
        scores = scores._replace(window_left=-1)
    _launch(f"trtllm-gen {name}", *batch[:-1], scores)


def _xqa(batch, workspace, q_len, mask):
    query, keys, *_, seq_lens, _, scores = batch
    require(machine.capability // 10 in (9, 12), "XQA runs on SM90 and SM12x")
    require(scores.lse is None, "XQA gives no log-sum-exp")
    require(q_len is not None, "XQA has no ragged queries")
    require(query.is_contiguous(), "XQA's query is contiguous")
    require(not any(each % keys.shape[3] for each in keys.stride()[:3]), "strides are whole heads")
    for scale in (scores.scale, scores.out_scale):
        is_tensor = getattr(scale, "dtype", None) == torch.float32 and scale.numel() == 1
        require(type(scale) is float or is_tensor, "a scale is a float, or one float32 in a tensor")
    require(len(workspace) > SEMAPHORE_BYTES, "scratch follows the semaphores")
    require(not workspace[:SEMAPHORE_BYTES].view(torch.int64).count_nonzero(), "semaphores are 0")
    if q_len > 1:
        shape = (len(seq_lens), q_len, 2 * -(-q_len // 32))
        require(mask is not None and (mask.shape, mask.dtype) == (shape, torch.uint16), "a mask")
        bits = (mask.int()[..., None] >> torch.arange(16) & 1).flatten(2)
        causal = torch.arange(bits.shape[2]) <= torch.arange(q_len)[:, None]
        require(scores.window_left < 0 or (bits == causal).all(), "a window has a causal mask")
        require(mask.is_contiguous(), "the mask is contiguous")
        scores = scores._replace(masks=bits[..., :q_len].bool())
    _launch("xqa", *batch[:-1], scores)


def _launch(name, query, keys, values, out, table, seq_lens, starts, scores):
    starts = list(map(int, starts))
    require_int32(block_tables=table, seq_lens=seq_lens)
    require(len(table) == len(seq_lens) == len(starts) - 1, "a table row and a length a request")
    require(starts[0] == 0 and starts[-1] == len(query), "the offsets cover the query")
    require(out.is_contiguous(), "out is contiguous")
    require(scores.sinks is None or scores.sinks.dtype == torch.float32, "sinks are float32")
    require_aligned(query, keys, values)
    machine.launches.append(name)
    attend(query, keys, values, out, starts, seq_lens.tolist(), table, scores)
