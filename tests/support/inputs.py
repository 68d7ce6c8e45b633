"""Inputs of every width, form and place, echoed by a model together with their padding."""

import itertools

import torch

import attnreg
from attnreg import Batch, RequestInput, TokenInput
from tests.support.toy import FULL, WIDTH

DECLARED = {
    "x": TokenInput(torch.float32, (WIDTH,), 0.5),
    "ids": TokenInput(torch.int64, padding=-(2**40) - 3),
    "flags": TokenInput(torch.bool, padding=True),
    "halves": TokenInput(torch.bfloat16, (3,), -2.0),
    "wide": TokenInput(torch.int16, (3000,), 7),
    "turns": TokenInput(torch.complex64, padding=1),
    "temperature": RequestInput(torch.float64, padding=1.25),
}
FORMS = {
    "tensor": lambda values: values,
    "strided": lambda values: torch.stack([values, values], -1)[..., 1],
    "offset": lambda values: torch.cat([values[:1], values])[1:],
    "list": lambda values: values.tolist(),
    "conjugate": lambda values: values.conj().resolve_conj().conj(),
}


def check_every_kind_of_input(start, **options):
    def wrap(model):
        def forward(positions, **inputs):
            model(positions, inputs["x"])
            # Each input's rows, and its last padding row. The model may also write to them.
            echoes = {n: [t.clone(), t[-1:].expand_as(t).clone()] for n, t in inputs.items()}
            for tensor in inputs.values():
                tensor.zero_()
            echoes["temperature"] = [attnreg.per_request(t) for t in echoes["temperature"]]
            return echoes

        return forward

    sizes = {"mode": "PIECEWISE", "mixed_sizes": [8], **options}
    engine = start([FULL], wrap=wrap, runner={"inputs": DECLARED}, **sizes)
    generator = torch.Generator().manual_seed(0)
    for form, queries in itertools.product(FORMS.values(), ([3], [2, 2])):
        given = {}
        for name, each in DECLARED.items():
            rows = len(queries) if isinstance(each, RequestInput) else sum(queries)
            values = torch.randint(-3, 100, (rows, *each.shape), generator=generator)
            given[name] = (values * 1j if name == "turns" else values).to(engine.device, each.dtype)
        batch = Batch(queries, [0] * len(queries), [[0], [1]][: len(queries)])
        echoes = engine.runner.run(batch, **{name: form(each) for name, each in given.items()})
        for name, (rows, padding) in echoes.items():
            assert torch.equal(rows, given[name]), name
            assert (padding == DECLARED[name].padding).all(), name
