"""The kit finds a backend's faults with ragged drafts, rejected ones and trees."""

from dataclasses import replace

import pytest

from attnreg import kit
from attnreg_backends.reference import ReferenceBackend
from tests.kit.broken import registry_with, seeing


class LeavesRaggedDecodesUnwritten(ReferenceBackend):
    def write(self, metadata, step, call):
        if not step.ragged_decode:
            super().write(metadata, step, call)


class TakesTheBoundForALength(ReferenceBackend):
    def attend(self, metadata, step, call):
        lengths = step.device.seq_lens
        if step.num_requests and not step.shape.captured:
            lengths = lengths.masked_fill(lengths == lengths.max(), step.shape.max_seq_len)
        super().attend(metadata, seeing(step, seq_lens=lengths), call)


class IgnoresTheTree(ReferenceBackend):
    def __init__(self, context):
        super().__init__(replace(context, config=replace(context.config, tree_drafts=False)))


class PositionsFollowTheOrder(ReferenceBackend):
    def attend(self, metadata, step, call):
        positions = step.device.positions.cummax(0).values
        super().attend(metadata, seeing(step, positions=positions), call)


@pytest.mark.parametrize(
    ("build", "case", "found"),
    [
        (LeavesRaggedDecodesUnwritten, "speculative", "check writes"),
        (TakesTheBoundForALength, "speculative", "drafts that the device rejects"),
        (IgnoresTheTree, "tree_drafts", "step.tree_mask is ignored"),
        (PositionsFollowTheOrder, "narrow_window_trees", "is off by"),
    ],
)
def test_each_fault_is_found(build, case, found):
    registry = registry_with(build, contract=2, features=["tree_drafts"])
    report = kit.check("subject", registry=registry, device="cpu", thorough=True, only=[case])
    assert report.status is kit.Status.FAILED
    assert found in str(report)
