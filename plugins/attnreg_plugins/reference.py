"""Plugin for the plain-torch backend."""

import attnreg
from attnreg import BackendInfo, Config, GraphSupport, Need, Padding, Support, hookimpl


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="reference",
        summary="Plain torch on any device; the yardstick for the others",
        contract=2,
        kinds=("full", "sliding", "chunked", "mla"),
        features=(
            *("soft_cap", "sinks", "temperature", "fp8_kv", "tensor_scales", "lse", "value_width"),
            *("shared_kv", "alibi", "spans", "indexer", "expanded_latent", "tree_drafts"),
        ),
        portable=True,
    )


@hookimpl
def attnreg_report(config: Config) -> Support:
    if config.device.platform == "cpu":
        reason = "on the CPU it reads each step's lengths from the graph's own tensors"
        return Support(GraphSupport.ALWAYS, reason, priority=10, padding=Padding.EMPTY)
    reason = "it loops over the requests on the host"
    return Support(
        GraphSupport.NEVER,
        reason,
        last_resort=True,
        padding=Padding.EMPTY,
        needs=(Need.HOST_LENGTHS,),
    )


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.reference import ReferenceBackend

    return ReferenceBackend(context)
