"""Saved plans: a group as JSON, and the checked fields of a whole record."""

from dataclasses import asdict, fields
from typing import Any

from attnreg._errors import ConfigError
from attnreg._resolver.groups import Choice, Downgrade, Group, Offer, Rejection
from attnreg._specs.config import LIMITS, Config
from attnreg._specs.device import Device
from attnreg._specs.layers import (
    MAX_LAYERS,
    AttentionSpec,
    Indexer,
    Latent,
    Spec,
    StateSpec,
    check_kv_sources,
)
from attnreg._specs.modes import GraphMode
from attnreg._specs.recurrences import RECURRENCES
from attnreg._specs.report import Need, Support
from attnreg._specs.saved import read_saved
from attnreg._specs.state_tensor import StateTensor
from attnreg._specs.validate import check_count, check_flag, check_strings, choose

SCHEMA = 1


def group_record(group: Group) -> dict[str, Any]:
    choice = group.choice
    return {
        "kind": group.spec.kind,
        "layers": group.layers,
        **asdict(group.spec),
        "backend": choice and choice.decode.backend,
        "prefill_backend": choice and choice.prefill.backend,
        "support": choice and choice.level.name,
        "reason": choice.limit.support.reason if choice else "no backend can serve this group",
        "reports": {
            offer.backend: {**asdict(offer.support), "level": offer.support.level.name}
            for offer in (choice.offers if choice else ())
        },
        "measured": group.measured,
        "kv_sources": group.kv_sources,
        "shares_kv": group.shares_kv,
        "rejected": {each.backend: each.reasons for each in group.rejected},
    }


def read_plan_fields(text: str | bytes) -> dict[str, Any]:
    """`Plan`'s arguments. A field that was added since the plan was saved takes its default."""
    return read_saved(text, SCHEMA, _plan_fields, refusal="cannot read the saved plan")


def read_config(record: dict[str, Any]) -> Config:
    return Config(**{**record, "device": Device(**record["device"])})


def _plan_fields(record: dict[str, Any]) -> dict[str, Any]:
    config = read_config(record["config"])
    page_size, num_layers = record["page_size"], record["num_layers"]
    check_count("page_size", page_size, most=LIMITS["page_size"])
    check_count("num_layers", num_layers, most=MAX_LAYERS)
    record = {"ragged_sizes": (), **record}
    for name, unit, most in (
        ("decode_sizes", config.query_len, config.decode_tokens),
        ("ragged_sizes", 1, config.ragged_tokens),
        ("mixed_sizes", 1, config.step_tokens),
    ):
        for size in record[name]:
            check_count(f"each of {name}", size, most=most)
            if size % unit:
                raise ConfigError(f"{name} must be multiples of {unit}, not {size}")
    groups = tuple(_group(index, group) for index, group in enumerate(record["groups"]))
    _check_groups(groups, num_layers, page_size)
    for group in groups:
        spec = group.spec
        if isinstance(spec, StateSpec) and spec != spec.with_drafts(config.speculative_tokens):
            raise ConfigError(f"{group} holds {spec.drafts} drafts, not speculative_tokens")
    return {
        "config": config,
        "mode": GraphMode.parse(record["mode"]),
        "page_size": page_size,
        "num_layers": num_layers,
        "groups": groups,
        "decode_sizes": tuple(sorted(record["decode_sizes"])),
        "ragged_sizes": tuple(sorted(record["ragged_sizes"])),
        "mixed_sizes": tuple(sorted(record["mixed_sizes"])),
        "downgrades": tuple(
            Downgrade(**{**each, "mode": GraphMode.parse(each["mode"])})
            for each in record["downgrades"]
        ),
        "warnings": check_strings("warnings", record["warnings"]),
    }


def _group(index: int, record: dict[str, Any]) -> Group:
    # A report with no needs was saved when contract 1, which has them all, was the only one.
    decode, prefill = (
        Offer(name, Support(**{"needs": tuple(Need), **record["reports"][name]}))
        for name in (record["backend"], record["prefill_backend"])
    )
    rejected = tuple(
        Rejection(name, check_strings("each of rejected", reasons))
        for name, reasons in record["rejected"].items()
    )
    check_flag("measured", measured := record.get("measured", False))
    spec, layers = read_spec(record), tuple(record["layers"])
    sources = tuple((layer, source) for layer, source in record.get("kv_sources", ()))
    check_kv_sources(sources, layers if isinstance(spec, AttentionSpec) else ())
    check_flag("shares_kv", shares := record.get("shares_kv", False))
    return Group(index, spec, layers, Choice(decode, prefill), rejected, measured, sources, shares)


def read_spec(record: dict[str, Any]) -> Spec:
    if record["kind"] == "state":
        tensors = tuple(StateTensor(**each) for each in record["tensors"])
        sizes = dict(record.get("recurrence") or {})
        kind = RECURRENCES[choose("recurrence", sizes.pop("name"), RECURRENCES)] if sizes else None
        recurrence, drafts = kind(**sizes) if kind else None, record.get("drafts", 0)
        return StateSpec(tensors, record["needs"], recurrence=recurrence, drafts=drafts)
    values = {each.name: record[each.name] for each in fields(AttentionSpec) if each.name in record}
    for name, part in (("latent", Latent), ("indexer", Indexer)):
        values[name] = part(**values[name]) if values.get(name) else None
    return AttentionSpec(**values)


def _check_groups(groups: tuple[Group, ...], num_layers: int, page_size: int) -> None:
    seen = set()
    for group in groups:
        if not group.layers:
            raise ConfigError(f"{group} has no layers")
        for layer in group.layers:
            check_count(f"each layer of {group}", layer, least=0, most=num_layers - 1)
            if (place := (type(group.spec), layer)) in seen:
                raise ConfigError(f"layer {layer} is listed twice")
            seen.add(place)
        for offer in group.served_by.offers:
            if not offer.support.kernel_page(page_size):
                raise ConfigError(f"{offer.backend} cannot take pages of {page_size}")
