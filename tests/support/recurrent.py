"""A model that is one named recurrence, an oracle for it, and an engine that rejects drafts."""

import math
from dataclasses import replace

import torch

import attnreg
from attnreg import Batch, CausalConv, GatedDelta, Mamba1, Mamba2, StateSpec, TokenInput
from attnreg.kit import _recurrence_oracle as oracle
from tests.support.toy import TOLERANCE, plan_for

_DELTA = GatedDelta(num_heads=2, num_key_heads=1, key_dim=8, value_dim=6)
SMALL = {
    "causal_conv": CausalConv(channels=10, conv_width=3),
    "mamba1": Mamba1(channels=10, state_size=4),
    "mamba2": Mamba2(num_heads=2, head_dim=6, state_size=4),
    "gated_delta": _DELTA,
    "channel_decay": replace(_DELTA, channel_decay=True),
}
_QWEN3_NEXT = GatedDelta(num_heads=32, num_key_heads=16, key_dim=128, value_dim=128)
PUBLISHED = {
    "lfm2": CausalConv(channels=2048, conv_width=3),
    "jamba": Mamba1(channels=8192, state_size=16),
    "nemotron-nano": Mamba2(num_heads=128, head_dim=80, state_size=128, groups=8),
    "granite": Mamba2(num_heads=64, head_dim=64, state_size=128),
    "falcon-h1": Mamba2(num_heads=24, head_dim=128, state_size=256),
    "qwen3-next": _QWEN3_NEXT,
    "kimi-linear": replace(_QWEN3_NEXT, num_key_heads=32, channel_decay=True),
}


class Layer:
    """Its input is the convolution's and the scan's side by side, and so is its output."""

    def __init__(self, recurrence, dtype=torch.float32, device="cpu"):
        self.recurrence, self.dtype, self.device = recurrence, dtype, device
        self.generator = torch.Generator().manual_seed(0)
        channels, width = recurrence.window.shape
        self.shapes = {"conv": (channels,), **getattr(recurrence, "inputs", {})}
        self.widths = [math.prod(shape) for shape in self.shapes.values()]
        self.width = sum(self.widths) + -sum(self.widths) % 16
        self.conv = {"weight": self._normal(channels, width) / 2, "bias": self._normal(channels)}
        parameters = getattr(recurrence, "parameters", {})
        self.weights = {name: self._normal(*shape) for name, shape in parameters.items()}
        if self.weights:
            self.weights["A"] = -self.weights["A"].float().exp()

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def split(self, x):
        # Narrow inputs go last, so that the wide ones stay aligned as a model's are.
        order = sorted(zip(self.shapes.items(), self.widths, strict=True), key=lambda p: -p[1])
        parts = x[:, : sum(self.widths)].split([width for _, width in order], 1)
        return {n: t.unflatten(1, shape) for ((n, shape), _), t in zip(order, parts, strict=True)}

    def draw(self, tokens):
        x = self._normal(tokens, self.width)
        for name, part in self.split(x).items():
            if name == "dt":
                part -= 2
            elif name in ("B", "C"):
                part /= part.shape[-1] ** 0.25
            elif name == "decay":
                part.copy_(-(part - 3).exp())
            elif name == "beta":
                part.sigmoid_()
        return x

    def calls(self, x):
        inputs = self.split(x)
        outs = [attnreg.causal_conv(inputs.pop("conv"), **self.conv, layer=0, silu=True)]
        if inputs:
            outs.append(getattr(attnreg, self.recurrence.name)(**inputs, **self.weights, layer=0))
        return outs

    def __call__(self, positions, x):
        return torch.cat([out.flatten(1) for out in self.calls(x)], 1)

    def oracle(self, x):
        tensors = self.recurrence.tensors()
        state = [x.new_zeros(each.shape, dtype=torch.float64) for each in tensors]
        conv, weights = ({k: w.double() for k, w in d.items()} for d in (self.conv, self.weights))
        rows = []
        for row in x.double():
            token = {name: each[0] for name, each in self.split(row[None]).items()}
            steps = [oracle.conv_step(state[0], {"x": token["conv"]}, conv, True)]
            if weights:
                steps.append(oracle.mamba_step(state[1], token, weights, (0, math.inf)))
            elif state[1:]:
                steps.append(
                    oracle.delta_step(state[1], token, self.recurrence.key_dim**-0.5, True)
                )
            outs, state = zip(*steps, strict=True)
            rows.append(torch.cat([out.flatten() for out in outs]))
        return torch.stack(rows)


class Engine:
    """Requests go by their slots. Each step is checked against the whole of their histories."""

    def __init__(self, recurrence, *, runner=None, **options):
        options = {"max_tokens": 160, "max_seq_len": 512, "mode": "NONE", **options}
        self.plan = plan = plan_for([StateSpec.of(recurrence)], **options)
        runner, dtype = runner or {}, getattr(torch, plan.config.dtype)
        device = runner["driver"].device if "driver" in runner else plan.config.device.torch_type
        self.layer = Layer(recurrence, dtype, device)
        self.cache = attnreg.Cache.allocate(plan, 1, device=device)
        inputs = {"x": TokenInput(dtype, (self.layer.width,))}
        self.runner = attnreg.Runner(plan, self.layer, self.cache, inputs=inputs, **runner)
        self.history = {}

    def step(self, work):
        """Run `{slot: new tokens}`, check the output, and return the prepared step."""
        new = {slot: self.layer.draw(count) for slot, count in work.items()}
        past = {slot: self.history.get(slot, rows[:0]) for slot, rows in new.items()}
        batch = Batch(list(work.values()), list(map(len, past.values())), state_slots=list(work))
        step = self.runner.prepare(batch)
        out = self.runner.run(step, x=torch.cat(list(new.values())))
        self.history |= {slot: torch.cat([past[slot], new[slot]]) for slot in work}
        expected = [self.layer.oracle(self.history[slot])[-work[slot] :] for slot in work]
        # The scan's output is judged apart from the convolution's, whose size is another.
        channels = self.layer.widths[0]
        for part in (slice(channels), slice(channels, None)):
            actual, exact = out[:, part].double(), torch.cat(expected)[:, part]
            limit = TOLERANCE[self.plan.config.dtype] / 2 * exact.norm(dim=1)
            assert ((actual - exact).norm(dim=1) <= limit).all()
        return step

    def reject(self, slot, tokens):
        self.history[slot] = self.history[slot][: len(self.history[slot]) - tokens]
