"""Trees of drafts on FA2 and XQA, on the double."""

import pytest

from attnreg import NoBackendError
from tests.backends.test_flashinfer_faults import GQA, SLIDING, on_the_double
from tests.support import speculation
from tests.support.toy import plan_for

TREES = {"tree_drafts": True, "dtype": "bfloat16", "page_size": 16}


@pytest.mark.parametrize(("mode", "drafts"), [("FULL_DECODE_ONLY", 4), ("NONE", 35)])
@pytest.mark.parametrize(("backend", "kernel"), [("flashinfer", "fa2 prefill"), ("trtllm", "xqa")])
def test_decodes_follow_the_tree(backend, kernel, mode, drafts):
    with on_the_double("h100") as (start, machine):
        names = {"backend": backend, "prefill_backend": "reference"}
        engine = start([GQA], **names, **TREES, mode=mode, speculative_tokens=drafts)
        machine.launches.clear()
        speculation.speculate(engine, rounds=5, uniform=True)
        assert machine.launches.count(kernel) == 5


@pytest.mark.parametrize(
    ("backend", "device", "spec", "cause"),
    [
        ("flashinfer", "h100", SLIDING, "its window follows"),
        ("trtllm", "h100", SLIDING, "its window follows"),
        ("trtllm", "b200", GQA, "takes no mask"),
    ],
)
def test_what_their_masks_cannot_say_is_refused(backend, device, spec, cause):
    with pytest.raises(NoBackendError, match=cause):
        plan_for([spec], backend=backend, device=device, **TREES)
