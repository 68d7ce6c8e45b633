"""When Hopper's kernel reads the new keys in place, and when it stores them. No kernel is run."""

import pytest

from attnreg import Latent, RecordedDriver
from tests.backends.triton_cases import heads
from tests.support import features
from tests.support.toy import Engine

pytest.importorskip("triton")
from attnreg_backends.triton import launch, run

READS, STORES, PAGED = ["_write", "packed"], ["packed, stores"], ["_write", "paged"]
SMALL = heads(4, 2, 64)


@pytest.fixture
def launches(monkeypatch):
    """The KV writes and the forms of Hopper's kernel that have been launched."""
    seen = []

    def note(kernel, grid, *args, **options):
        given = dict(zip(kernel.arg_names, args, strict=False))
        if "stores" in given:
            seen.append(("packed" if given["rows"] else "paged") + ", stores" * given["stores"])
        elif kernel.fn.__name__ == "_write":
            seen.append("_write")

    monkeypatch.setattr(launch, "interpret", note)
    monkeypatch.setattr(run, "_can_copy", lambda operands, layer: layer.is_aligned)
    return seen


def engine_for(spec=SMALL, **options):
    limits = {"max_seq_len": 1024, "max_tokens": 1024, "max_seqs": 2, "page_size": 16}
    options = {"device": "h100", "dtype": "bfloat16", "mode": "NONE", **limits, **options}
    runner = {"driver": RecordedDriver()}
    return Engine([spec], backend="triton", runner=runner, **options)


@pytest.mark.parametrize(
    ("work", "options", "expected"),
    [
        ({"new": 20}, {}, STORES),
        ({"new": 20}, {"spec": heads(2, 2, 64)}, READS),
        ({"new": 528}, {"spec": heads(64, 8, 16)}, STORES),
        ({"new": 529}, {"spec": heads(64, 8, 16)}, READS),
        ({"new": 20, "old": 1}, {}, PAGED),
        ({"new": 800, "old": 1}, {}, READS),
        ({"new": 800}, {"kv_dtype": "fp8"}, PAGED),
        ({"new": 20}, {"mode": "FULL", "mixed_sizes": [32]}, PAGED),
        ({"new": 20}, {"mode": "FULL", "mixed_sizes": [800]}, READS),
    ],
)
def test_the_write_is_left_out_only_where_nothing_can_read_it(launches, work, options, expected):
    engine = engine_for(**options)
    for each in ({"old": 3}, work):
        launches.clear()
        batch, x, _ = engine.schedule(each)
        engine.runner.run(batch, x=x)
    assert launches == expected


def test_both_forms_are_launched_at_start_up(launches):
    engine_for()
    assert {"packed", "paged"} <= set(launches)


def test_expanded_latents_are_packed(launches):
    spec, runner = heads(2, 2, 192, latent=Latent(512, 64)), {"driver": RecordedDriver()}
    options = {"device": "h100", "dtype": "bfloat16", "mode": "NONE", "max_tokens": 256}
    features.Engine([spec], backend="triton", runner=runner, **options)
    assert set(launches) == {"_write", "packed"}
