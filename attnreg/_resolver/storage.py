"""Plans as JSON."""

import json
from dataclasses import asdict, fields
from typing import Any

from attnreg._errors import ConfigError
from attnreg._resolver.plan import Choice, Downgrade, Group, Offer, Plan, Rejection
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.layers import AttentionSpec, Latent, Spec, StateSpec, StateTensor
from attnreg._specs.modes import GraphMode
from attnreg._specs.report import Support
from attnreg._specs.saved import read_saved
from attnreg._specs.validate import check_count

SCHEMA = 1


def plan_to_json(plan: Plan) -> str:
    record = {
        "schema": SCHEMA,
        "requested_mode": plan.config.mode,
        "mode": plan.mode,
        "downgrades": [asdict(downgrade) for downgrade in plan.downgrades],
        "warnings": plan.warnings,
        "decode_sizes": plan.decode_sizes,
        "mixed_sizes": plan.mixed_sizes,
        "page_size": plan.page_size,
        "scratch_pages": plan.scratch_pages,
        "scratch_slots": plan.scratch_slots,
        "bytes_per_page": plan.bytes_per_page,
        "bytes_per_slot": plan.bytes_per_slot,
        "workspace_bytes": plan.workspace_bytes,
        "num_layers": plan.num_layers,
        "groups": [group_record(group) for group in plan.groups],
        "config": asdict(plan.config),
    }
    return json.dumps(record, indent=2)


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
        "rejected": {each.backend: each.reasons for each in group.rejected},
    }


def plan_from_json(text: str | bytes) -> Plan:
    return read_saved(text, SCHEMA, _plan, refusal="cannot read the saved plan")


def _plan(record: dict[str, Any]) -> Plan:
    config = Config(**{**record["config"], "device": Device(**record["config"]["device"])})
    check_count("page_size", record["page_size"])
    for name, unit in (("decode_sizes", config.query_len), ("mixed_sizes", 1)):
        for size in record[name]:
            check_count(f"each of {name}", size, most=config.step_tokens)
            if size % unit:
                raise ConfigError(f"{name} must be multiples of {unit}, not {size}")
    return Plan(
        config=config,
        mode=GraphMode.parse(record["mode"]),
        page_size=record["page_size"],
        num_layers=record["num_layers"],
        groups=tuple(_group(index, group) for index, group in enumerate(record["groups"])),
        decode_sizes=tuple(sorted(record["decode_sizes"])),
        mixed_sizes=tuple(sorted(record["mixed_sizes"])),
        downgrades=tuple(
            Downgrade(**{**each, "mode": GraphMode.parse(each["mode"])})
            for each in record["downgrades"]
        ),
        warnings=tuple(record["warnings"]),
    )


def _group(index: int, record: dict[str, Any]) -> Group:
    decode, prefill = (
        Offer(name, Support(**record["reports"][name]))
        for name in (record["backend"], record["prefill_backend"])
    )
    rejected = tuple(Rejection(name, tuple(why)) for name, why in record["rejected"].items())
    return Group(index, _spec(record), tuple(record["layers"]), Choice(decode, prefill), rejected)


def _spec(record: dict[str, Any]) -> Spec:
    if record["kind"] == "state":
        return StateSpec(tuple(StateTensor(**each) for each in record["tensors"]), record["needs"])
    values = {field.name: record[field.name] for field in fields(AttentionSpec)}
    return AttentionSpec(**{**values, "latent": values["latent"] and Latent(**values["latent"])})
