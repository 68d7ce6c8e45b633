"""Keeping the ranks of a `torch.distributed` job in step."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from attnreg._errors import AttnregError, ConfigError, PlanError, StepError, describe
from attnreg._resolver.plan import Plan

# These may differ between ranks that run the same graphs.
_LOCAL_KEYS = {
    "device",
    "rejected",
    "reports",
    "warnings",
    "notes",
    "downgrades",
    "workspace_bytes",
    "metadata_bytes",
}
# How long a rank that has failed stays for the others to hear of it: it may be the store's host.
_FAREWELL = timedelta(seconds=5)
# A graph for one kind of step also serves the kinds before it.
_DECODE, _RAGGED, _MIXED = range(3)

Ranks: TypeAlias = Sequence[dist.ProcessGroup | None]
"""A runner's `process_group` and `data_parallel`, as they were given."""


@contextlib.contextmanager
def together(
    ranks: Ranks,
    plan: Plan | None = None,
    *,
    task: str = "start",
    kind: type[AttnregError] = PlanError,
) -> Iterator[None]:
    """The scope of one stage of a task. Unless all ranks succeed, with equal plans, all raise.

    Those that did succeed raise a `kind`.

    Outcomes go through the groups' stores and not their collectives, because a rank may fail
    while the others are waiting in one of the model's.
    """
    untold = [_Outcomes(group, task, kind) for group in ranks if group]
    try:
        yield
        facts = dict(_facts("", json.loads(plan.to_json()))) if plan and untold else {}
        while untold:
            _check_equal(untold.pop(0).exchange(facts))
    except Exception as error:
        causes = [outcomes.fail(error) for outcomes in untold]
        if cause := next(filter(None, causes), None):
            raise kind(cause) from error
        raise


def on_any_rank(ranks: Ranks, flag: bool) -> bool:
    """Whether any rank has the flag set. Ask between stages, where none of them can have left."""
    for group in filter(None, ranks):
        flag = any(each["flag"] for each in _Outcomes(group).exchange({"flag": flag}))
    return flag


class _Outcomes:
    """How one stage ended on each of a group's ranks: with facts, or with an error's text."""

    def __init__(
        self, group: dist.ProcessGroup, task: str = "start", kind: type[AttnregError] = PlanError
    ) -> None:
        self._task, self._kind = task, kind
        self._store, self._rank = group.get_group_store(), dist.get_rank(group)
        stage = self._store.add(f"attnreg/stages/{self._rank}", 1)
        self._keys = [f"attnreg/{stage}/{rank}" for rank in range(dist.get_world_size(group))]

    def exchange(self, facts: dict[str, Any]) -> list[dict[str, Any]]:
        self._store.set(self._keys[self._rank], json.dumps(facts))
        outcomes = []
        for key in self._keys:
            outcomes.append(json.loads(self._store.get(key)))
            if isinstance(outcomes[-1], str):
                raise self._kind(outcomes[-1])
        return outcomes

    def fail(self, error: Exception) -> str | None:
        """Tell the others. Returns an earlier failure, if this one is of a collective it broke."""
        cause = None
        with contextlib.suppress(RuntimeError):  # the store is gone, or the others are stuck
            told = (json.loads(self._store.get(k)) for k in self._keys if self._store.check([k]))
            cause = next((outcome for outcome in told if isinstance(outcome, str)), None)
            text = cause or f"rank {dist.get_rank()} could not {self._task}: {describe(error)}"
            self._store.set(self._keys[self._rank], json.dumps(text))
            self._store.wait(self._keys, _FAREWELL)
        return None if isinstance(error, ConfigError | self._kind) else cause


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

    def agree(
        self, tokens: int, decode: bool, ragged: bool, veto: str | None
    ) -> tuple[int, bool, bool, str | None]:
        """The least that covers every rank's batch. An idle rank's asks for nothing."""
        veto = veto if tokens else None
        kind = _DECODE if decode else _RAGGED if ragged else _MIXED
        tokens, kind, vetoed, refuser = self._reduce(tokens, kind, bool(veto), 0)
        if refuser:
            raise StepError(f"rank {refuser - 1} refused its batch, so no rank runs this step")
        veto = veto or ("another rank asked" if vetoed else None)
        return tokens, kind == _DECODE, kind == _RAGGED, veto

    def refuse(self) -> None:
        """Tell the others that this rank's batch is bad, or they would wait for it for ever."""
        self._reduce(0, 0, 0, dist.get_rank(self._group) + 1)

    def _reduce(self, *values: int) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()
