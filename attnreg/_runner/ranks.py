"""Keeping the ranks of a `torch.distributed` job in step."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from attnreg._errors import ConfigError, PlanError, StepError, describe
from attnreg._resolver.plan import Plan

# These may differ between ranks that run the same graphs.
_LOCAL_KEYS = {
    "device",
    "rejected",
    "reports",
    "warnings",
    "downgrades",
    "workspace_bytes",
    "metadata_bytes",
}


@contextlib.contextmanager
def starting_together(plan: Plan, groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """The scope of one rank's set-up. Unless all succeed with equal plans, all raise."""
    try:
        yield
    except Exception as error:
        for group in groups:
            _gather(describe(error), group)
        raise
    facts = dict(_facts("", json.loads(plan.to_json()))) if groups else {}
    for plans in [_gather(facts, group) for group in groups]:
        for rank, outcome in enumerate(plans):
            if isinstance(outcome, str):
                raise PlanError(f"rank {rank} could not start: {outcome}")
        _check_equal(plans)


def _gather(value: object, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _check_equal(plans: list[dict[str, Any]]) -> None:
    first = plans[0]
    differences = [
        f"{key} is {first.get(key)!r} on rank 0 and {other.get(key)!r} on rank {rank}"
        for rank, other in enumerate(plans)
        for key in first | other
        if first.get(key) != other.get(key)
    ]
    if differences:
        raise PlanError("the ranks' plans differ:\n  " + "\n  ".join(differences))


def _facts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if path == "groups":
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        if key not in _LOCAL_KEYS:
            yield from _facts(f"{path}.{key}".lstrip("."), item)


class DataParallel:
    """Agrees on how each step is dispatched, with one all-reduce of four integers on the host."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if "cpu:" not in dist.get_backend_config(group):
            raise ConfigError(
                "data_parallel needs a group with a CPU backend, such as "
                "new_group(backend='gloo'): on any other, each step would wait for the device"
            )
        self._group = group

    def agree(self, tokens: int, decode: bool, veto: str | None) -> tuple[int, bool, str | None]:
        """The least that covers every rank's batch. An idle rank's asks for nothing."""
        veto = veto if tokens else None
        tokens, mixed, vetoed, refuser = self._reduce(tokens, not decode, bool(veto), 0)
        if refuser:
            raise StepError(f"rank {refuser - 1} refused its batch, so no rank runs this step")
        return tokens, not mixed, veto or ("another rank asked" if vetoed else None)

    def refuse(self) -> None:
        """Tell the others that this rank's batch is bad, or they would wait for it for ever."""
        self._reduce(0, 0, 0, dist.get_rank(self._group) + 1)

    def _reduce(self, *values: int) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()
