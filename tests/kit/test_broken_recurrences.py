"""The kit catches state backends that get a recurrence wrong."""

from dataclasses import replace

import pytest
import torch

from attnreg import ConvCall, MambaCall, Registry, Support, kit
from attnreg_backends.state import RecurrenceBackend, recurrences
from attnreg_plugins import state
from tests.support.plugins import make_plugin


def check(case, build=RecurrenceBackend):
    info = {"kinds": ["state"], "features": state.attnreg_backend().features, "contract": 2}
    report = Support("ALWAYS", "made for a test", padding="EMPTY")
    registry = Registry([make_plugin("subject", report, build=build, **info)])
    report = kit.check("subject", registry=registry, thorough="numerics" in case, only=[case])
    return [each.check for each in report.failures]


def changing(change):
    class Changed(RecurrenceBackend):
        def forward(self, metadata, step, call):
            super().forward(metadata, step, change(call))

    return Changed


def in_mamba(**changes):
    return lambda call: replace(call, **changes) if isinstance(call, MambaCall) else call


def reverse_taps(call):
    return replace(call, weight=call.weight.flip(1)) if isinstance(call, ConvCall) else call


def one_decay_a_head(call):
    if isinstance(call, ConvCall):
        return call
    return replace(call, decay=call.decay.mean(2, keepdim=True).expand_as(call.decay))


def test_the_sound_one_passes():
    assert check("gated_delta_speculative") == []


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("mamba2", in_mamba(dt_limit=(0.0, 1e9))),
        ("mamba1", in_mamba(D=None)),
        ("causal_conv", reverse_taps),
        ("channel_decay", one_decay_a_head),
        ("mamba2_speculative", lambda call: replace(call, drafts=None, lengths=None)),
        ("gated_delta", lambda call: replace(call, state=call.state.clone())),
    ],
    ids=["limit", "skip", "taps", "decay", "drafts", "state-not-stored"],
)
def test_a_dropped_argument_is_caught(case, change):
    assert check(case, changing(change))


@pytest.mark.parametrize("wrong", range(3))
def test_one_wrong_number_of_accepted_drafts_is_caught(wrong, monkeypatch):
    class Miscounts(recurrences._Requests):
        def __init__(self, *args):
            super().__init__(*args)
            self.accepted = self.accepted + (self.accepted == wrong) * (self._computed > 3)

    monkeypatch.setattr(recurrences, "_Requests", Miscounts)
    assert check("mamba2_speculative")


def test_a_reused_slot_that_is_not_cleared_is_caught(monkeypatch):
    def stale(requests):
        return requests._call.state[requests._slots].float()

    monkeypatch.setattr(recurrences._Requests, "state", stale)
    assert check("mamba1")


def test_a_softplus_that_overflows_is_caught(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "softplus", lambda x: x.exp().log1p())
    assert check("mamba2_plain_numerics")


def test_a_state_that_passes_through_the_model_s_dtype_is_caught(monkeypatch):
    load = recurrences._Requests.state
    monkeypatch.setattr(recurrences._Requests, "state", lambda r: load(r).bfloat16().float())
    assert check("gated_delta_bfloat16_numerics") == ["writes"]


def test_a_state_that_is_lost_at_a_chunk_s_edge_is_caught(monkeypatch):
    in_chunks = recurrences.scans.in_chunks

    def forgetful(scan, state, inputs, chunk):
        out, last = in_chunks(scan, state, inputs, chunk)
        if out.shape[1] > 64:
            rest = {name: each[:, 64:] for name, each in inputs.items()}
            out[:, 64:] = in_chunks(scan, torch.zeros_like(state), rest, chunk)[0]
        return out, last

    monkeypatch.setattr(recurrences.scans, "in_chunks", forgetful)
    assert check("gated_delta") == ["eager"]
