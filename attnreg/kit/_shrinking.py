"""From a failure to the smallest batch, the fewest options and the likeliest cause."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from attnreg.kit import _causes as causes
from attnreg.kit._batches import BatchSpec, Values
from attnreg.kit._cases import CaseSpec
from attnreg.kit._report import Failure

OUTPUT_CHECKS = ("eager", "replay", "mixed_replay")
# The others say all that there is to say, whatever the step.
EXPLAINED_BY_THE_STEP = (*OUTPUT_CHECKS, "writes", "stray_writes", "runs", "capture")
_EFFORT = 80
"""In small steps. A large one counts for several."""
_HEADS = ("num_heads", "num_kv_heads", "num_key_heads", "groups")


def shrink_batch(
    run: Callable[[BatchSpec], Failure | None], batch: BatchSpec, failure: Failure
) -> tuple[BatchSpec, Failure]:
    """Take from a failing step whatever it fails without. What it cannot lose names the cause."""
    explains = failure.check in EXPLAINED_BY_THE_STEP and causes.is_vague(failure)
    if not run(batch):
        return batch, replace(failure, cause=causes.HISTORY) if explains else failure
    hint = None
    for simplify, cause in _SIMPLIFICATIONS:
        plainer = simplify(batch)
        if plainer == batch or (cause is None and failure.check not in OUTPUT_CHECKS):
            continue
        if found := run(plainer):
            batch, failure = plainer, found
        elif cause:
            hint = hint or cause(batch)

    candidates, effort = batch.smaller(), 0.0
    while effort < _EFFORT and (candidate := next(candidates, None)):
        effort += 1 + len(candidate.requests) / 100 + sum(candidate.computed_lens) / 10_000
        if (found := run(candidate)) and found.check == failure.check:
            # The larger batch tells causes apart better, unless it told none.
            named = min(failure, found, key=causes.is_vague).cause
            batch, failure, candidates = candidate, replace(found, cause=named), candidate.smaller()
    if failure.check in EXPLAINED_BY_THE_STEP and (hint or causes.is_vague(failure)):
        failure = replace(failure, cause=hint or _by_size(batch, failure) or failure.cause)
    return batch, failure


_SIMPLIFICATIONS: list[
    tuple[Callable[[BatchSpec], BatchSpec], Callable[[BatchSpec], str] | None]
] = [
    (lambda batch: replace(batch, values=Values.PLAIN), lambda batch: causes.VALUES[batch.values]),
    (BatchSpec.unshared, lambda batch: causes.SHARING),
    (
        lambda batch: replace(batch, in_order=False, moved_pages=()),
        lambda batch: causes.MOVED_PAGE if batch.moved_pages else causes.IN_ORDER,
    ),
    (lambda batch: replace(batch, rejects=False), lambda batch: causes.REJECTED),
    (lambda batch: replace(batch, eager=True), None),
    (lambda batch: replace(batch, frees_pages=False), None),
]


def _by_size(batch: BatchSpec, failure: Failure) -> str | None:
    if len(batch.requests) > 8:
        size = causes.MANY_REQUESTS
    elif max(batch.query_lens, default=0) > 60:
        size = causes.LONG_QUERY
    elif batch.longest > 250:
        size = causes.LONG_CONTEXT
    else:
        return None
    return f"{size}; or {failure.cause}" if failure.check.endswith("replay") else size


def shrink_options(
    fails: Callable[[CaseSpec], bool], outline: CaseSpec, failure: Failure, *, compiles: bool
) -> Failure:
    """Add the options without which the case passes.

    Args:
        compiles: Whether another shape or dtype is too dear to try, as it takes another build.
    """
    needed = {}
    changes = list(_changes(outline, compiles))
    if not changes or not fails(outline):
        return failure
    for name, text, undo in changes:
        if fails(undo(outline)):
            outline = undo(outline)
        else:
            needed[name] = text
    if not needed:
        return failure
    hints = [causes.OPTIONS[name] for name in needed if name in causes.OPTIONS]
    cause = "; or ".join(hints) if hints and causes.is_vague(failure) else failure.cause
    return replace(failure, cause=f"it takes {' with '.join(needed.values())}: {cause}")


def _changes(
    outline: CaseSpec, compiles: bool
) -> Iterator[tuple[str, str, Callable[[CaseSpec], CaseSpec]]]:
    """Each way in which it differs from its situation's plain case, and how to undo that."""
    options = ("cache", "layout", "inputs", "model", "table", "tensor_scales", "plain_calls")
    for option in fields(outline):
        if option.name in options and (value := getattr(outline, option.name)) != option.default:
            yield option.name, f"{option.name}={value}", _setting(option.name, option.default)
    for part in () if compiles else ("config", "spec"):
        changes = getattr(outline, part)
        for name in changes:
            names = [each for each in _HEADS if each in changes] if name in _HEADS else [name]
            if name == names[0] and (name, changes[name]) != ("tp", 1):
                text = ", ".join(f"{each}={changes[each]}" for each in names)
                yield name, text, _dropping(part, names)


def _setting(option: str, value: object) -> Callable[[CaseSpec], CaseSpec]:
    return lambda outline: outline.changed(**{option: value})


def _dropping(part: str, names: list[str]) -> Callable[[CaseSpec], CaseSpec]:
    def undo(outline: CaseSpec) -> CaseSpec:
        kept = {name: value for name, value in getattr(outline, part).items() if name not in names}
        return replace(outline, spec=kept) if part == "spec" else replace(outline, config=kept)

    return undo
