"""The toy engine on a model that uses every feature of a spec, and an oracle for each."""

import math
from dataclasses import replace

import torch

import attnreg
from tests.support import toy


def exact(spec, query, key, value, *, slopes=None, sinks=None, visible=None):
    """One whole request in float64: its output and its log-sum-exp."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    at = torch.arange(len(key), device=key.device)
    distance = at[:, None] - at
    visible = distance >= 0 if visible is None else visible
    hidden = ~visible | (distance >= (spec.window or math.inf))
    outs, totals = [], []
    for head in range(query.shape[1]):  # all heads' scores at once would take gigabytes
        scores = query[:, head] @ key[:, head].T * spec.softmax_scale
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        if slopes is not None:
            scores = scores - slopes[head] * distance
        total = scores.masked_fill_(hidden, -math.inf).logsumexp(-1)
        totals.append(total if sinks is None else total.logaddexp(sinks[head]))
        outs.append((scores - totals[-1][:, None]).exp() @ value[:, head])
    return torch.stack(outs, 1), torch.stack(totals, 1)


def best_tokens(query, key, weights, top_k):
    """A `[tokens, tokens]` mask of the keys that an indexer chooses."""
    heads = zip(weights.unbind(1), query.unbind(1), strict=True)
    scores = sum(weight[:, None] * (head @ key.T).relu() for weight, head in heads)
    causal = torch.ones_like(scores, dtype=torch.bool).tril()
    order = scores.masked_fill(~causal, -math.inf).argsort(descending=True, stable=True)
    return causal & (order.argsort() < top_k)


class Model:
    """With `absorbs`, it hands latent layers to `attention`. With `lse`, that sways its output."""

    def __init__(self, layers, dtype, device, *, lse=False, absorbs=False, fp8=False):
        generator = torch.Generator().manual_seed(0)

        def weight(*shape, fan_in=toy.WIDTH):
            return (torch.randn(shape, generator=generator) / math.sqrt(fan_in)).to(device, dtype)

        self.layers, self.lse, self.absorbs, self.spans = layers, lse, absorbs, ()
        self.weights, self.fp8 = [], fp8
        for spec in layers:
            heads, width = spec.num_heads, spec.head_value_dim
            own = {
                "query": weight(toy.WIDTH, heads, spec.head_dim),
                "key": weight(toy.WIDTH, spec.cache_heads, spec.key_dim),
                "value": weight(toy.WIDTH, spec.cache_heads, spec.value_dim),
                "out": weight(heads * width, toy.WIDTH, fan_in=heads * width),
                "by_head": weight(heads, fan_in=1),
            }
            if spec.latent:
                rows = heads * (spec.head_dim - spec.latent.rope_dim + width)
                own["up"] = weight(rows, spec.latent.rank, fan_in=spec.latent.rank)
            if spec.index_dim:
                own["index"] = weight(toy.WIDTH, spec.indexer.num_heads + 2, spec.index_dim).sign()
            self.weights.append(own)

    def __call__(self, positions, x):
        return self._run(x, self._attend, attnreg.select_tokens)

    def oracle(self, x):
        def select(*tensors, layer, top_k):
            return best_tokens(*tensors, top_k)

        return self._run(x.double(), self._exact, select)

    def _run(self, x, attend, select):
        # An indexer gets small integers, so that no rounding can change its choice.
        signs, stored, chosen = x.sign(), {}, None
        for layer, (spec, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            w = {name: each.to(x.dtype) for name, each in weights.items()}
            query, *own = (_project(x, w[name]) for name in ("query", "key", "value"))
            if self.fp8:  # values that the cache holds exactly
                own = [_project(signs, w[name].sign()) / 4 for name in ("key", "value")]
            stored[layer] = own if spec.kv_source is None else stored[spec.kv_source]
            if spec.index_dim:
                rows = _project(signs, w["index"])
                tensors = rows[:, 2:], rows[:, 0], rows[:, 1, : spec.indexer.num_heads]
                chosen = select(*tensors, layer=layer, top_k=spec.indexer.top_k)
            options = {"sinks": w["by_head"]} if spec.sinks else {}
            options |= {"slopes": w["by_head"].abs() / 4} if spec.alibi else {}
            out, lse = attend(layer, query, *stored[layer], w.get("up"), chosen, options)
            x = x + out.flatten(1) @ w["out"]
            x = (x + lse.mean(1, keepdim=True).sin().to(x.dtype) if self.lse else x).tanh()
        return x

    def _attend(self, layer, query, key, value, up, chosen, options):
        spec = self.layers[layer]
        options = {**options, "layer": layer, "return_lse": self.lse}
        options |= {"indices": chosen} if spec.indexer else {}
        if not spec.latent:
            result = attnreg.attention(query, key, value, **options)
        elif not self.absorbs:
            result = attnreg.latent_attention(query, key[:, 0], up, **options)
        else:
            plain, up = spec.head_dim - spec.latent.rope_dim, up.unflatten(0, (spec.num_heads, -1))
            inner = torch.einsum("thd,hdr->thr", query[..., :plain], up[:, :plain])
            query = torch.cat([inner, query[..., plain:]], -1)
            result = attnreg.attention(query, key, key[..., : spec.value_dim], **options)
            out, lse = result if self.lse else (result, None)
            return torch.einsum("thr,hdr->thd", out, up[:, plain:]), lse
        return result if self.lse else (result, None)

    def _exact(self, layer, query, key, value, up, chosen, options):
        spec, visible = self.layers[layer], chosen if self.layers[layer].indexer else None
        if spec.latent:
            latent, rotary = key.split([spec.latent.rank, spec.latent.rope_dim], -1)
            heads = (latent[:, 0] @ up.T).unflatten(1, (spec.num_heads, -1))
            key, value = heads.tensor_split([-spec.head_value_dim], -1)
            key = torch.cat([key, rotary.expand(-1, spec.num_heads, -1)], -1)
        if spec.spans:
            visible = torch.ones(len(key), len(key), dtype=torch.bool, device=key.device).tril()
            for start, end in self.spans:
                visible[start:end, start:end] = True
        return exact(spec, query, key, value, visible=visible, **options)


def _project(x, weight):
    return (x @ weight.flatten(1)).unflatten(1, weight.shape[1:])


def _scaled_cache(layers, options):
    plan = toy.plan_for(layers, **{k: v for k, v in options.items() if k != "runner"})
    config, driver = plan.config, options.get("runner", {}).get("driver")
    pages = config.max_seqs * -(-config.max_seq_len // plan.page_size)
    cache = attnreg.Cache.allocate(plan, pages, device=driver and driver.device)
    scales = {"key_scale": 0.5, "value_scale": 0.5}
    return attnreg.Cache({layer: replace(kv, **scales) for layer, kv in cache.kv.items()})


class Engine(toy.Engine):
    def __init__(self, layers, *, absorbs=False, **options):
        def build(_):
            config = self.plan.config
            forms = {"lse": config.lse, "absorbs": absorbs, "fp8": config.fp8_kv}
            self.model = Model(layers, self.dtype, self.device, **forms)
            self.model.mixers = {}
            return self.model

        if "kv_dtype" in options:
            options["runner"] = {
                **options.get("runner", {}),
                "cache": _scaled_cache(layers, options),
            }
        super().__init__(layers, wrap=build, **options)

    def serve(self, *steps):
        """Run each `{name: new tokens}`, and return the steps' modes."""
        return [self.step(work).mode for work in steps]
