"""The kernels that we are held against, called directly and planned for the timed batch.

Each takes a workload whose new tokens are already stored, and returns microseconds a layer.
"""

import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from attnreg import AttentionCall
from attnreg.kit._oracle import exact_attention
from tests.benchmarks.timing import check_close
from tests.benchmarks.workload import BYTES_A_US, Workload

EVERY = slice(None)
WORKSPACE_BYTES = 2**30


def for_shape(shape):
    """By name, those that can do this work."""
    spec, fp8 = shape.spec, shape.kv_dtype != "bfloat16"
    if spec.indexer:
        return {"dense flashinfer_mla": dense_mla}
    if shape.parents:
        return {"FA2 masked": fa2_masked, "XQA": xqa}
    if spec.latent and shape.is_decode:
        return {"FA3 MLA": fa3_mla}
    if spec.head_dim > 256:
        return {"2.9 TB/s": lambda load: shape.cache_bytes / BYTES_A_US}
    peers = {}
    if shape.is_decode:
        peers |= {"FA2": fa2_decode, "XQA": xqa}
    elif not spec.latent:
        peers |= {"FA2": paged("fa2"), "FA2 graph plan": paged("fa2", for_graphs=True)}
    if shape.prefixes:
        peers["cascade"] = cascade
    elif not (fp8 or spec.latent):  # on an fp8 cache, FA3 needs an fp8 query
        peers["FA3"] = paged("fa3")
    if not shape.has_past:
        peers["FA3 ragged"] = fa3_ragged
        if not spec.window:
            peers["cuDNN"] = cudnn
    return peers


def writes_for(shape):
    """The ways to store the new keys and values, which none of the peers does."""
    writes = {"our write": our_write}
    return writes | {"FlashInfer's write": their_write} if shape.kv_dtype == "bfloat16" else writes


@functools.cache
def _workspace(device, zeroed=False):
    """XQA keeps counters in its own, which must start at zero."""
    return (torch.zeros if zeroed else torch.empty)(
        WORKSPACE_BYTES, dtype=torch.uint8, device=device
    )


def _offsets(counts):
    return torch.tensor([0, *np.cumsum(counts)], dtype=torch.int32)


def _paging(load, rows=EVERY, first=0, end=None):
    """The tokens from `first` to `end` of some requests, as FlashInfer's planners take them.

    Offsets are on the host and page ids on the device, which spares the planners any sync.
    """
    size, table = load.page_size, load.table[rows]
    end = load.seq_lens[rows] if end is None else end
    columns = np.arange(table.shape[1]) * size
    is_used = (np.reshape(first, (-1, 1)) <= columns) & (columns < end[:, None])
    last = torch.tensor((end - 1) % size + 1, dtype=torch.int32)
    return _offsets(is_used.sum(1)), load.on_device(table[is_used]), last


def _layer(load):
    """What every planner is told of the layer: by position, and by keyword."""
    spec = load.spec
    return (spec.num_heads, spec.num_kv_heads, spec.head_dim, load.page_size), {
        "q_data_type": load.key.dtype,
        "kv_data_type": load.last_cache.keys.dtype,
        "window_left": (spec.window or 0) - 1,
    }


def _time_paged(load, attend):
    query = load.query[: load.tokens]
    out = query.new_empty(*query.shape[:2], load.spec.value_dim)

    def run_layer(kv):
        attend(query, (kv.keys, kv.values), out=out)
        return out

    return load.time_peer(run_layer)


def decode_wrapper(load):
    """An FA2 decode wrapper in graph mode, and the call that plans it."""
    import flashinfer

    paging, (sizes, options) = _paging(load), _layer(load)
    buffers = (tensor.to(load.device, copy=True) for tensor in paging)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(load.device), "NHD", True, True, *buffers, backend="fa2"
    )
    options |= {"q_len_per_req": 1 + load.shape.drafts} if load.shape.drafts else {}
    return wrapper, functools.partial(wrapper.plan, *paging, *sizes, **options)


def fast_decode_plan(load):
    """The call that replans that wrapper with the least work on the host."""
    import flashinfer

    wrapper, plan = decode_wrapper(load)
    plan()
    return functools.partial(flashinfer.fast_decode_plan, wrapper, *plan.args, **plan.keywords)


def fa2_decode(load):
    wrapper, plan = decode_wrapper(load)
    plan()
    return _time_paged(load, wrapper.run)


def _prefill_wrapper(load, family, query_lens, paging, for_graphs=False, causal=True):
    import flashinfer

    indices, (sizes, options) = (_offsets(query_lens), *paging), _layer(load)
    buffers = [tensor.to(load.device, copy=True) for tensor in indices if for_graphs]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        _workspace(load.device), "NHD", for_graphs, *buffers, backend=family
    )
    wrapper.plan(*indices, *sizes, causal=causal, **options)
    return wrapper


def paged(family, for_graphs=False):
    """A plan for graphs splits the work in another way, which some batches gain from."""

    def time(load):
        wrapper = _prefill_wrapper(load, family, load.query_lens, _paging(load), for_graphs)
        return _time_paged(load, wrapper.run)

    return time


def fa2_masked(load):
    import flashinfer

    # The planner packs the mask on the device, by offsets that it takes from these.
    indices = [each.to(load.device) for each in (_offsets(load.query_lens), *_paging(load))]
    mask = np.concatenate([load.shape.mask(length).ravel() for length in load.seq_lens])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(load.device), backend="fa2")
    sizes, options = _layer(load)
    wrapper.plan(*indices, *sizes, custom_mask=torch.from_numpy(mask).to(load.device), **options)
    return _time_paged(load, wrapper.run)


def xqa(load):
    from flashinfer import decode

    new, mask = 1 + load.shape.drafts, None
    if new > 1:
        rows = [[int(sees @ 2 ** np.arange(new)), 0] for sees in load.shape.mask(new)]
        mask = torch.tensor([rows] * len(load.seq_lens), dtype=torch.uint16).to(load.device)
    attend = functools.partial(
        decode.trtllm_batch_decode_with_kv_cache,
        workspace_buffer=_workspace(load.device, zeroed=True),
        block_tables=load.on_device(load.table),
        seq_lens=load.on_device(load.seq_lens),
        max_seq_len=load.table.shape[1] * load.page_size,
        bmm1_scale=load.spec.softmax_scale,
        window_left=(load.spec.window or 0) - 1,
        kv_layout="NHD",
        q_len_per_req=new,
        mask=mask,
    )
    return _time_paged(load, attend)


def cascade(load):
    """FA2 on each prefix, FA2 on the rest, and a merge. Sorting the batch by prefix is free."""
    import flashinfer

    tokens = np.array([each.tokens for each in load.prefixes])
    sizes = [len(each.members) for each in load.prefixes]
    sharing = [request for each in load.prefixes for request in each.members]
    order = np.concatenate([sharing, np.setdiff1d(range(load.tokens), sharing)]).astype(int)
    skipped = np.pad(np.repeat(tokens, sizes), (0, len(order) - len(sharing)))
    leaders = [each.members[0] for each in load.prefixes]
    prefixes = _prefill_wrapper(
        load, "fa2", sizes, _paging(load, leaders, end=tokens), causal=False
    )
    rest = _prefill_wrapper(load, "fa2", load.query_lens, _paging(load, order, skipped))
    query, shared = load.query[order.tolist()], slice(len(sharing))

    def run_layer(kv):
        out, lse = rest.run(query, (kv.keys, kv.values), return_lse=True)
        other = prefixes.run(query[shared], (kv.keys, kv.values), return_lse=True)
        flashinfer.merge_state_in_place(out[shared], lse[shared], *other)
        return out

    return load.time_peer(run_layer, lambda out: load.check(out[order.argsort().tolist()]))


def fa3_mla(load):
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    spec, (offsets, pages, _) = load.spec, _paging(load)
    indices = (_offsets(load.query_lens), offsets, pages, torch.from_numpy(load.seq_lens))
    buffers = (tensor.to(load.device, copy=True) for tensor in indices)
    wrapper = BatchMLAPagedAttentionWrapper(_workspace(load.device), True, *buffers, backend="fa3")
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(*indices),
        num_heads=spec.num_heads,
        head_dim_ckv=spec.latent.rank,
        head_dim_kpe=spec.latent.rope_dim,
        page_size=load.page_size,
        causal=False,
        sm_scale=spec.softmax_scale,
        q_data_type=load.query.dtype,
        kv_data_type=load.last_cache.keys.dtype,
    )
    return _time_paged(
        load, lambda q, kv, out: wrapper.run(query=q, kv_cache=kv[0][:, :, 0], out=out)
    )


def dense_mla(load):
    """Our own backend, on the same batch with no indexer."""
    dense = replace(load.shape, spec=replace(load.spec, indexer=None))
    return Workload(dense, load.copies).time_ours("flashinfer_mla")


def _uncached(load):
    """The new tokens' query, key and value, and their check. A latent's heads come expanded."""
    spec = load.spec
    if not spec.latent:
        return [each[: load.tokens] for each in (load.query, load.key, load.value)], load.check
    widths = spec.head_dim, spec.head_dim, spec.head_dim - spec.latent.rope_dim
    query, key, value = (load._random(load.tokens, spec.num_heads, width) for width in widths)
    last = slice(-int(load.query_lens[-1]), None)
    expected = exact_attention(replace(spec, latent=None), query[-8:], key[last], value[last], None)
    return [query, key, value], lambda out: check_close("its output", out[-8:], expected, 1e-2)


def fa3_ragged(load):
    import flashinfer

    (query, key, value), check = _uncached(load)
    offsets, (sizes, options) = _offsets(load.query_lens), _layer(load)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
        _workspace(load.device), backend="fa3"
    )
    options |= {"kv_data_type": key.dtype, "head_dim_vo": value.shape[2], "causal": True}
    wrapper.plan(offsets, offsets, *sizes[:3], **options)
    return load.time_peer(lambda kv: wrapper.run(query, key, value), check)


def cudnn(load):
    """Through torch: one call for prompts of one length, and otherwise one for each.

    torch's packed form builds a plan at every call, and a graph of it crashes the process.
    """
    tensors, check = _uncached(load)
    lengths = load.query_lens.tolist()
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    if len({*lengths}) == 1:
        batches = [[each.unflatten(0, (len(lengths), -1)) for each in tensors]]
    else:
        batches = [*zip(*(each[None].split(lengths, 1) for each in tensors), strict=True)]
    outs = []

    def run_layer(kv):
        dense = ([each.transpose(1, 2) for each in batch] for batch in batches)
        outs[:] = [attend(*batch, None, False, 0.0, True)[0] for batch in dense]
        return outs[-1]

    return load.time_peer(
        run_layer, lambda _: check(torch.cat([out.transpose(1, 2).flatten(0, 1) for out in outs]))
    )


def _time_write(load, write):
    key, value, slots = load.key[: load.tokens], load.value[: load.tokens], load.new_tokens[2]
    result = torch.empty(1)

    def run_layer(kv):
        write(key, value, kv)
        return result

    def check(_):
        assert all(old[slots].equal(new) for old, new in load.stored_rows()), "it stored other rows"

    for old, _ in load.stored_rows():
        old[slots] = 0
    return load.time_peer(run_layer, check)


def our_write(load):
    from attnreg_backends.triton.write import write_kv

    step = SimpleNamespace(
        shape=SimpleNamespace(tokens=load.tokens),
        device=SimpleNamespace(counts=load.on_device([len(load.requests), load.tokens])),
        slot_mapping=load.new_tokens[2],
    )

    def write(key, value, kv):
        write_kv(step, AttentionCall(key, key, value, key, kv, None), load.spec)

    return _time_write(load, write)


def their_write(load):
    import flashinfer

    offsets, pages, last = (each.to(load.device) for each in _paging(load))
    tokens, paging = load.new_tokens[:2], (pages, offsets, last)

    def write(key, value, kv):
        if latent := load.spec.latent:
            widths = [latent.rank, latent.rope_dim]
            new, old = key[:, 0].split(widths, -1), kv.keys[:, :, 0].split(widths, -1)
            flashinfer.append_paged_mla_kv_cache(*new, *tokens, *old, *paging)
        else:
            flashinfer.append_paged_kv_cache(key, value, *tokens, (kv.keys, kv.values), *paging)

    return _time_write(load, write)
