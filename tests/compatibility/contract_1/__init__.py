"""The plugin's hooks. Planning loads this module, so it imports no torch and no kernel."""

import attnreg
from attnreg import AttentionSpec, BackendInfo, GraphSupport, Refusal, Support, hookimpl


@hookimpl
def attnreg_backend() -> BackendInfo:
    return BackendInfo(
        name="example",
        summary="torch's scaled_dot_product_attention over gathered pages",
        contract=1,
        kinds=("full", "sliding"),
        platforms=("cpu", "cuda"),
    )


@hookimpl
def attnreg_report(spec: AttentionSpec) -> Support | Refusal:
    if spec.head_dim % 8:
        return Refusal(f"torch's fused kernels need a head size in eights, not {spec.head_dim}")
    reason = "it pads queries to the longest, which in a mixed graph would be the whole step"
    return Support(GraphSupport.UNIFORM_BATCH, reason)


@hookimpl
def attnreg_build(context: "attnreg.BackendContext") -> object:
    from tests.compatibility.contract_1.backend import ExampleBackend

    return ExampleBackend(context)
