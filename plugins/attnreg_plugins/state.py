"""Plugin for recurrent layers."""

import attnreg
from attnreg import BackendInfo, GraphSupport, Need, Support, hookimpl


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="state",
        summary="Per-request slots for Mamba, convolution and linear-attention layers",
        contract=2,
        kinds=("state",),
    )


@hookimpl
def attnreg_report() -> Support:
    return Support(
        GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE,
        "prefills run request by request, and a state cannot take back a rejected draft",
        priority=10,
        needs=(Need.HOST_LENGTHS,),
    )


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.state import StateBackend

    return StateBackend(context)
