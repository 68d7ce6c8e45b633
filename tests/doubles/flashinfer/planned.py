"""The planned kernels: the two paged wrappers, and the MLA module.

A plan puts a schedule on the device and returns a layout, which a launch takes as a host argument.
A launch fails if the layout that it froze, or the lengths that it reads, are not the schedule's.
"""

import itertools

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


def _store(schedule, layout, *lists):
    words = np.concatenate([[hash(layout) % 2**31, len(lists[-1])], *lists]).astype(np.int32)
    schedule[: words.nbytes] = torch.from_numpy(words.view(np.uint8))


def _load(schedule, layout):
    """The query offsets, page offsets and lengths that were planned last."""
    words = schedule[: len(schedule) // 4 * 4].view(torch.int32).numpy()
    require(words[0] == hash(layout) % 2**31, "a replan keeps the layout that a graph froze")
    requests = words[1]
    return np.split(words[2 : 3 * requests + 4], [requests + 1, 2 * requests + 2])


def _lengths(page_starts, last_page_lens, page_size):
    return (np.diff(page_starts) - 1).clip(0) * page_size + last_page_lens


def _split(indices, page_starts):
    return [indices[start:end] for start, end in itertools.pairwise(page_starts)]


def _fa2_layout(queries, heads, kv_heads, dim, graph, uniform, may_split):
    """The tile, the grid, whether contexts are split, and the bytes of partials and schedule."""
    group, budget = heads // kv_heads, 2 * machine.sms // kv_heads
    tokens, requests = int(queries.sum()), len(queries)
    ragged = graph and not uniform
    rows = (tokens - requests + 1) * group if ragged else tokens * group // requests
    tile = 128 if rows > 64 and dim < 256 else 64 if rows > 16 else 16
    tiles = (
        -(-tokens * group // tile) + requests - 1 if ragged else -(queries * -group // tile).sum()
    )
    grid, split = int(max(budget, tiles)), may_split and (ragged or tiles <= budget)
    partials = split * heads * -(-grid * tile // group) * (dim + 1) * 4
    return (tile, grid, bool(split)), partials, 13 * grid + 4 * (requests + split * tokens) + 128


def _fa3_layout(queries, heads, dim):
    works = -(-int(queries.sum()) // (192 if dim == 64 else 128)) + len(queries) - 1
    works *= heads if works <= 4096 else 1
    return (works,), 0, 28 * works + 4 * machine.sms + 128


class _Wrapper:
    _custom_mask_buf = _mask_indptr_buf = None

    def __init__(self, workspace, layout, graph, backend, buffers):
        require(backend in ("fa2", "fa3"), "the family is named, since auto may change it")
        require(backend == "fa2" or machine.capability == 90, "FA3 runs on SM90")
        require(layout == "NHD", "the double reads NHD")
        require(not graph or all(map(torch.is_tensor, buffers)), "a graph brings its buffers")
        self._graph, self._family, self._buffers = graph, backend, buffers
        self.reset_workspace_buffer(workspace, torch.empty(8 * 2**20, dtype=torch.uint8))

    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        self._workspace, self._schedule = float_workspace_buffer, int_workspace_buffer

    def _stage(self, *tensors):
        if not self._graph:
            self._buffers = [each.clone() for each in tensors[:-1]] + [tensors[-1]]
            return
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            require(buffer.shape == tensor.shape, "a graph's batch size is fixed")
            buffer.copy_(tensor)

    def _plan(self, starts, page_starts, lengths, geometry, uniform=False, may_split=True):
        heads, kv_heads, dim, self._page_size = geometry
        queries = np.diff(starts)
        require(dim % 64 == 0, "the head size is a multiple of 64")
        require((queries <= lengths).all(), "a request has at least as many keys as queries")
        if self._family == "fa3":
            require(dim <= 256 and self._dtypes[0] == self._dtypes[1], "FA3 has this kernel")
            self._layout, partials, size = _fa3_layout(queries, heads, dim)
        else:
            self._layout, partials, size = _fa2_layout(
                queries, heads, kv_heads, dim, self._graph, uniform, may_split
            )
        require(partials <= len(self._workspace), "the partial outputs fit the workspace")
        require(size <= len(self._schedule), "the schedule fits its buffer")
        machine.planned.append(self._family)
        _store(self._schedule, self._layout, starts, page_starts, lengths)

    def run(
        self, q, paged_kv_cache, *, k_scale=None, v_scale=None, out=None, lse=None, return_lse=False
    ):
        keys, values = paged_kv_cache
        require((q.dtype, keys.dtype) == self._dtypes, "the dtypes are the planned ones")
        require(keys.stride() == values.stride(), "keys and values have the same strides")
        scale = (self._scores.scale or q.shape[-1] ** -0.5) * (k_scale or 1)
        scores = self._scores._replace(
            scale=scale, out_scale=v_scale or 1, lse=lse if return_lse else None
        )
        name = f"{self._family} {self.KIND}"
        launch = (name, self._workspace, self._schedule, self._layout, self._buffers[-3:])
        mask = (self._custom_mask_buf, self._mask_indptr_buf)
        opaque(_run, *launch, mask, q, keys, values, out, scores)
        return out


def _run(name, workspace, schedule, layout, buffers, mask, query, keys, values, out, scores):
    page_starts, last_page_lens, indices = buffers
    starts, planned_pages, planned_lengths = _load(schedule, layout)
    lengths = _lengths(page_starts.numpy(), last_page_lens.numpy(), keys.shape[1])
    require(np.array_equal(lengths, planned_lengths), "the device's lengths are the planned ones")
    require(starts[-1] == len(query), "the query has the planned rows")
    require_aligned(query, keys, values, out)
    if mask[0] is not None:
        require(name == "fa2 prefill" and mask[0].dtype == torch.uint8, "FA2 takes a packed mask")
        require_int32(mask_indptr=mask[1])
        scores = scores._replace(masks=list(_unpack_masks(*mask, np.diff(starts), lengths)))
    workspace[: 2**16].fill_(0xFF)
    machine.launches.append(name)
    attend(query, keys, values, out, starts, lengths, _split(indices, planned_pages), scores)


def _unpack_masks(packed, byte_starts, queries, lengths):
    for start, count, length in zip(byte_starts.tolist(), queries, lengths, strict=False):
        bits = np.unpackbits(packed[start:].numpy(), bitorder="little")[: count * length]
        yield torch.from_numpy(bits.reshape(count, length).astype(bool))


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    KIND = "prefill"

    def __init__(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        use_cuda_graph=False,
        qo_indptr_buf=None,
        paged_kv_indptr_buf=None,
        paged_kv_indices_buf=None,
        paged_kv_last_page_len_buf=None,
        custom_mask_buf=None,
        mask_indptr_buf=None,
        *,
        backend="auto",
    ):
        buffers = [qo_indptr_buf, paged_kv_indptr_buf, paged_kv_last_page_len_buf]
        buffers.append(paged_kv_indices_buf)
        self._custom_mask_buf, self._mask_indptr_buf = custom_mask_buf, mask_indptr_buf
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, backend, buffers)

    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        packed_custom_mask=None,
        causal=False,
        sm_scale=None,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type="float16",
        kv_data_type=None,
        seq_lens=None,
        disable_split_kv=False,
    ):
        host = (qo_indptr, paged_kv_indptr, paged_kv_last_page_len)
        require_int32(indices=paged_kv_indices, **dict(zip(("q", "kv", "last"), host, strict=True)))
        self._stage(*host, paged_kv_indices)
        self._dtypes = (q_data_type, kv_data_type or q_data_type)
        self._scores = Scores(sm_scale, 1, window_left, logits_soft_cap, causal=causal)
        starts, page_starts, last = (opaque(each.numpy) for each in host)
        lengths = _lengths(page_starts, last, page_size)
        lengths = lengths if seq_lens is None else opaque(seq_lens.numpy)
        if not self._graph:  # these offsets count bits, and the kernel takes them for bytes
            offsets = np.cumsum([0, *np.diff(starts) * lengths], dtype=np.int32)
            self._custom_mask_buf, self._mask_indptr_buf = packed_custom_mask, torch.tensor(offsets)
        geometry = (num_qo_heads, num_kv_heads, head_dim_qk, page_size)
        self._plan(starts, page_starts, lengths, geometry, may_split=not disable_split_kv)


class BatchPrefillWithRaggedKVCacheWrapper(_Wrapper):
    def __init__(self, float_workspace_buffer, kv_layout="NHD", *, backend="auto"):
        super().__init__(float_workspace_buffer, kv_layout, False, backend, ())

    def plan(
        self,
        qo_indptr,
        kv_indptr,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        head_dim_vo=None,
        *,
        causal=False,
        sm_scale=None,
        q_data_type="float16",
        disable_split_kv=False,
    ):
        require_int32(qo_indptr=qo_indptr, kv_indptr=kv_indptr)
        self._dtypes = (q_data_type, q_data_type)
        self._heads = [(num_qo_heads, head_dim_qk), (num_kv_heads, head_dim_vo or head_dim_qk)]
        self._scores = Scores(sm_scale or head_dim_qk**-0.5, causal=causal)
        starts, key_starts = opaque(qo_indptr.numpy), opaque(kv_indptr.numpy)
        lengths = np.diff(key_starts if causal else starts)
        geometry = (num_qo_heads, num_kv_heads, head_dim_qk, 1)
        self._plan(starts, key_starts, lengths, geometry, may_split=not disable_split_kv)

    def run(self, q, k, v, *, out=None, lse=None, return_lse=False):
        require(q.dtype == self._dtypes[0], "the dtypes are the planned ones")
        require([q.shape[1:], v.shape[1:]] == self._heads, "the heads are the planned ones")
        machine.launches.append(f"{self._family} ragged")
        starts, key_starts, _ = opaque(_load, self._schedule, self._layout)
        scores = self._scores._replace(lse=lse if return_lse else None)
        opaque(attend_ragged, q, k, v, out, starts, key_starts, scores)
        return out


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    KIND = "decode"

    def __init__(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        use_cuda_graph=False,
        use_tensor_cores=False,
        paged_kv_indptr_buffer=None,
        paged_kv_indices_buffer=None,
        paged_kv_last_page_len_buffer=None,
        backend="auto",
    ):
        require(use_tensor_cores, "tensor cores are on, for any group size and query length")
        buffers = [paged_kv_indptr_buffer, paged_kv_last_page_len_buffer, paged_kv_indices_buffer]
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, backend, buffers)
        self._dtypes = None

    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, **kw
    ):
        self._stage(indptr, last_page_len, indices)
        self._dtypes = (kw["q_data_type"], kw["kv_data_type"])
        self._replan(indptr, last_page_len, (num_qo_heads, num_kv_heads, head_dim, page_size), **kw)

    def _replan(
        self,
        indptr,
        last_page_len,
        geometry,
        *,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type="float16",
        kv_data_type=None,
        sm_scale=None,
        q_len_per_req=1,
    ):
        require_int32(indptr=indptr, last_page_len=last_page_len)
        require((q_data_type, kv_data_type) == self._dtypes, "plan() has built these kernels")
        if (in_flight := machine.copies_in_flight) is not None:
            require(self not in in_flight, "the last plan's copy has left the pinned buffer")
            in_flight.add(self)
        self._scores = Scores(sm_scale, 1, window_left, logits_soft_cap)
        page_starts, last = opaque(indptr.numpy), opaque(last_page_len.numpy)
        starts, lengths = np.arange(len(indptr)), _lengths(page_starts, last, geometry[-1])
        self._plan(starts * q_len_per_req, page_starts, lengths, geometry, uniform=True)


def fast_decode_plan(
    self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, **kw
):
    """Like the real one, it copies nothing into a graph's buffers."""
    require(self._graph, "outside a graph, the fast planner takes only device tensors")
    self._replan(indptr, last_page_len, (num_qo_heads, num_kv_heads, head_dim, page_size), **kw)


def get_batch_mla_module(
    backend, dtype_q, dtype_kv, dtype_o, dtype_idx, head_dim_ckv, head_dim_kpe, use_profiler
):
    require(backend == "fa2" or machine.capability == 90, "FA3 runs on SM90")
    require(head_dim_ckv % 128 == head_dim_kpe % 64 == 0, "the widths have a kernel")
    require((dtype_o, dtype_idx, use_profiler) == (dtype_q, torch.int32, False), "a usual build")
    return _MlaModule(f"{backend} mla", (dtype_q, dtype_kv))


class _MlaModule:
    def __init__(self, name, dtypes):
        self._name, self._dtypes = name, dtypes

    def plan(
        self,
        float_workspace_buffer,
        int_workspace_buffer,
        page_locked_int_workspace_buffer,
        qo_indptr,
        kv_indptr,
        kv_len,
        num_heads,
        head_dim_o,
        causal,
        /,
    ):
        buffers = float_workspace_buffer, int_workspace_buffer, page_locked_int_workspace_buffer
        return self._plan(*buffers, qo_indptr, kv_indptr, kv_len, num_heads, head_dim_o, causal)

    def _plan(self, workspace, schedule, pinned, starts, page_starts, lengths, heads, rank, causal):
        require_int32(starts=starts, page_starts=page_starts, lengths=lengths)
        lists = [opaque(each.numpy) for each in (starts, page_starts, lengths)]
        rows = np.diff(lists[0]) * heads
        tile = 128 if rows.sum() // len(rows) > 64 else 64
        require(tile % heads == 0, "no tile ends inside a token, where it would omit a key")
        require(-(-rows // tile).sum() + machine.sms <= 16384, "the work items fit")
        require(machine.sms * 128 * (2 * rank + 4) <= len(workspace), "the partial outputs fit")
        size = 4 * (9 * 16384 + 5 * machine.sms)
        require(size <= min(len(schedule), len(pinned)), "the schedule fits its buffers")
        _store(schedule, (tile, causal), *lists)
        return tile, causal

    def run(
        self,
        float_workspace_buffer,
        int_workspace_buffer,
        plan_info_vec,
        q_nope,
        q_pe,
        ckv_cache,
        kpe_cache,
        kv_indices,
        o,
        maybe_lse,
        mask_mode_code,
        num_heads,
        page_size,
        sm_scale,
        return_lse_base_on_e,
        ckv_scale,
        kpe_scale,
        maybe_ckv_scale_arr,
        /,
    ):
        plan = float_workspace_buffer, int_workspace_buffer, plan_info_vec
        tensors = q_nope, q_pe, ckv_cache, kpe_cache, kv_indices, o, maybe_lse
        scales = sm_scale, ckv_scale, kpe_scale, maybe_ckv_scale_arr
        require(not return_lse_base_on_e, "the double gives its log-sum-exp in base 2")
        opaque(self._run, *plan, *tensors, mask_mode_code, num_heads, page_size, *scales)

    def _run(self, workspace, schedule, layout, q_nope, q_pe, ckv, kpe, indices, out, *options):
        lse, mask_mode, heads, page_size, sm_scale, ckv_scale, kpe_scale, scales = options
        starts, page_starts, lengths = _load(schedule, layout)
        require((q_nope.dtype, ckv.dtype) == self._dtypes, "the dtypes are the module's")
        require(q_nope.shape[:2] == (starts[-1], heads), "the query has the planned rows")
        require(ckv.dim() == 3 and ckv.shape[1] == page_size, "the cache is [pages, page, width]")
        require(scales is None and mask_mode == layout[1], "the mask is the planned one")
        require_aligned(q_nope, q_pe, ckv, kpe, out)
        workspace[: 2**16].fill_(0xFF)
        machine.launches.append(self._name)
        query = torch.cat([q_nope.float() * ckv_scale, q_pe.float() * kpe_scale], -1)
        used, indices = indices[: page_starts[-1]].unique(return_inverse=True)
        require(((used >= 0) & (used < len(ckv))).all(), "page ids are in the cache")
        keys = torch.cat([each.view(torch.uint8)[used] for each in (ckv, kpe)], -1).view(ckv.dtype)
        ckv = keys[..., : ckv.shape[2]]
        pages, scores = (
            _split(indices, page_starts),
            Scores(sm_scale, ckv_scale, causal=layout[1], lse=lse),
        )
        attend(query, keys[:, :, None], ckv[:, :, None], out, starts, lengths, pages, scores, 0)
