"""A plan's groups and sizes as plain text."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from attnreg._resolver.groups import Group
from attnreg._specs.layers import Spec, StateSpec
from attnreg._specs.modes import GraphMode
from attnreg._specs.report import Need


def explain_group(group: Group) -> str:
    lines = [f"{group}: {describe_spec(group.spec)}", f"  layers   {_ranges(group.layers)}"]
    if choice := group.choice:
        names = choice.decode.backend
        if choice.prefill != choice.decode:
            names += f" for decode, {choice.prefill.backend} for prefill"
        lines.append(f"  backend  {names}{', chosen by measurement' * group.measured}")
        lines.append(f"  support  {choice.level.name}: {choice.limit.support.reason}")
        if isinstance(group.spec, StateSpec) and not group.spec.recurrence:
            lines.append("  speed    slow: it names no recurrence, so the model's mixer runs it")
        if readers := _ranges([layer for layer, _ in group.kv_sources]):
            copies = f"keep copies of earlier layers' pages: {names} does not support shared_kv"
            how = "read earlier layers' pages" if group.shares_kv else copies
            lines.append(f"  cache    layers {readers} {how}")
    else:
        lines.append("  backend  none")
    lines += [f"  not {each.backend}: {'; '.join(each.reasons)}" for each in group.rejected]
    return "\n".join(lines)


def explain_shared_refusal(group: Group) -> str:
    counts = Counter(reason for each in group.rejected for reason in each.reasons)
    shared = [reason for reason, count in counts.items() if count == len(group.rejected)]
    return f"{group}: {'; '.join(shared) or 'each candidate has its own reasons'}"


def explain_drafts(groups: Sequence[Group], mode: GraphMode) -> Iterator[str]:
    for group in groups:
        choice = group.served_by
        if mode.has_decode_graphs and not choice.takes_ragged_decodes:
            yield (
                f"{group.backend} takes only uniform decodes for {group}, so a step in which some "
                "request brings fewer drafts has no decode graph"
            )
        for offer in choice.offers:
            needs = offer.support.needs
            always = Need.HOST_LENGTHS in needs
            if always or (Need.PREFILL_LENGTHS in needs and offer == choice.prefill):
                steps = "steps" if always and offer == choice.decode else "mixed steps"
                yield (
                    f"{offer.backend} needs exact lengths on the host for {group}, so its {steps} "
                    "wait for the device if they have Batch.rejected"
                )


def describe_spec(spec: Spec) -> str:
    if isinstance(spec, StateSpec):
        parts = ["x".join(map(str, tensor.shape)) for tensor in spec.unnamed().tensors]
    else:
        parts = [f"{spec.num_heads} heads", f"{spec.num_kv_heads} KV heads"]
        parts.append(f"head size {spec.head_dim}")
        if spec.latent:
            parts.append(f"a latent of {spec.key_dim}")
        if spec.v_head_dim:
            parts.append(f"values of {spec.v_head_dim}")
        if spec.indexer:
            parts.append(f"the top {spec.indexer.top_k} tokens")
        if spec.window:
            parts.append(f"window {spec.window}")
    return ", ".join([*parts, *spec.features])


def _ranges(layers: Sequence[int]) -> str:
    """`[0, 1, 2, 5]` as `0-2 5`."""
    runs = [
        [layer for _, layer in run]
        for _, run in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    ]
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def explain_bytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.0f} KiB"
