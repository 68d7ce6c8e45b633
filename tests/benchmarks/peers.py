"""FlashInfer's kernels, called directly on a workload whose new tokens are already stored."""

import functools

import numpy as np
import torch

from attnreg.bench._timing import device_us
from tests.benchmarks.timing import captured

BF16 = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}


def _offsets(counts):
    return torch.tensor([0, *np.cumsum(counts)], dtype=torch.int32)


def _workspace():
    return torch.zeros(2**30, dtype=torch.uint8, device="cuda")


def _paging(load):
    """Host offsets with device indices, which spares the planner any sync."""
    last = torch.from_numpy((load.seq_lens - 1) % load.page_size + 1)
    return _offsets(load.page_counts), torch.from_numpy(load.pages).cuda(), last


def _time(name, load, run_layer):
    query = load.query[: load.tokens]
    out = query.new_empty(*query.shape[:2], load.spec.value_dim)
    replay, _ = captured(lambda: [run_layer(query, kv, out) for kv in load.cache.kv.values()])
    out.fill_(torch.nan)
    replay()
    load.check(out, name)
    return device_us(replay) / load.copies


def _time_wrapper(name, load, wrapper):
    return _time(name, load, lambda q, kv, out: wrapper.run(q, (kv.keys, kv.values), out=out))


def decode_wrapper(load):
    """An FA2 decode wrapper in graph mode, and the call that plans it."""
    import flashinfer

    spec, paging = load.spec, _paging(load)
    buffers = (tensor.to("cuda", copy=True) for tensor in paging)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "NHD", True, True, *buffers, backend="fa2"
    )
    heads = (spec.num_heads, spec.num_kv_heads, spec.head_dim, load.page_size)
    return wrapper, functools.partial(wrapper.plan, *paging, *heads, **BF16)


def fast_decode_plan(load):
    """The call that replans that wrapper with the least work on the host."""
    import flashinfer

    wrapper, plan = decode_wrapper(load)
    plan()
    return functools.partial(flashinfer.fast_decode_plan, wrapper, *plan.args, **plan.keywords)


def _prefill_wrapper(load, family):
    import flashinfer

    spec, indices = load.spec, (_offsets(load.query_lens), *_paging(load))
    buffers = (tensor.to("cuda", copy=True) for tensor in indices)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        _workspace(), "NHD", True, *buffers, backend=family
    )
    heads = (spec.num_heads, spec.num_kv_heads, spec.head_dim, load.page_size)
    wrapper.plan(*indices, *heads, causal=True, **BF16)
    return wrapper


def fa2(load):
    if load.query_lens.max() > 1:
        return _time_wrapper("FA2", load, _prefill_wrapper(load, "fa2"))
    wrapper, plan = decode_wrapper(load)
    plan()
    return _time_wrapper("FA2", load, wrapper)


def fa3(load):
    return _time_wrapper("FA3", load, _prefill_wrapper(load, "fa3"))


def xqa(load):
    from flashinfer.decode import trtllm_batch_decode_with_kv_cache

    new, mask = 1 + load.drafts, None
    if load.drafts:
        rows = [[(2 << row) - 1, 0] for row in range(new)]
        mask = torch.tensor([rows] * len(load.seq_lens), dtype=torch.uint16).cuda()
    decode = functools.partial(
        trtllm_batch_decode_with_kv_cache,
        workspace_buffer=_workspace(),
        block_tables=torch.from_numpy(load.table).cuda(),
        seq_lens=torch.from_numpy(load.seq_lens).cuda(),
        max_seq_len=load.table.shape[1] * load.page_size,
        bmm1_scale=load.spec.softmax_scale,
        kv_layout="NHD",
        q_len_per_req=new,
        mask=mask,
    )
    return _time("XQA", load, lambda q, kv, out: decode(q, (kv.keys, kv.values), out=out))


def fa3_mla(load):
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    spec, (offsets, pages, _) = load.spec, _paging(load)
    indices = (_offsets(load.query_lens), offsets, pages, torch.from_numpy(load.seq_lens))
    buffers = (tensor.to("cuda", copy=True) for tensor in indices)
    wrapper = BatchMLAPagedAttentionWrapper(_workspace(), True, *buffers, backend="fa3")
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(*indices),
        num_heads=spec.num_heads,
        head_dim_ckv=spec.latent.rank,
        head_dim_kpe=spec.latent.rope_dim,
        page_size=load.page_size,
        causal=False,
        sm_scale=spec.softmax_scale,
        **BF16,
    )
    return _time(
        "FA3", load, lambda q, kv, out: wrapper.run(query=q, kv_cache=kv.keys[:, :, 0], out=out)
    )
