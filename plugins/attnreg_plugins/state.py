"""Plugin for state layers in plain torch."""

import attnreg
from attnreg import BackendInfo, Config, GraphSupport, Need, Padding, StateSpec, Support, hookimpl


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="state",
        summary="State layers in plain torch on any device: a named recurrence, or a model's mixer",
        contract=2,
        kinds=("state",),
        features=("causal_conv", "mamba1", "mamba2", "gated_delta", "channel_decay", "drafts"),
        portable=True,
    )


@hookimpl
def attnreg_report(config: Config, spec: StateSpec) -> Support:
    if not spec.recurrence:
        return Support(
            GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE,
            "prefills run request by request, and a state cannot take back a rejected draft",
            priority=10,
            needs=(Need.HOST_LENGTHS,),
        )
    if config.device.platform == "cpu":
        reason = "on the CPU it reads each step's lengths from the graph's own tensors"
        return Support(GraphSupport.ALWAYS, reason, priority=10, padding=Padding.EMPTY)
    return Support(
        GraphSupport.UNIFORM_BATCH,
        "prefills run request by request",
        priority=10,
        last_resort=config.device.platform != "npu",
        needs=(Need.HOST_LENGTHS,),
    )


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from attnreg_backends.state import RecurrenceBackend, StateBackend

    is_named = isinstance(context.spec, StateSpec) and context.spec.recurrence
    return RecurrenceBackend(context) if is_named else StateBackend(context)
