"""The likely cause of each way to fail."""

from attnreg.kit._batches import Values
from attnreg.kit._report import Failure

CAUSES = {
    "capture": "the backend cannot be built, warmed up or captured at the level that it reports",
    "runs": "the report accepts a config or a batch that the backend does not handle",
    "host_reads": "lengths are read from step.device, or a copy blocks; "
    "report Need.HOST_LENGTHS and take them from step.host",
    "addresses": "a hook binds a new tensor, and the graph still uses the old one; copy in place, "
    "and keep what only the host uses in NumPy arrays",
    "stray_writes": "a write ignores step.slot_mapping, or takes its slots from an earlier step",
    "writes": "new tokens are not stored, or not with the cache's strides and scales; "
    "or a new request's state does not start from zeros, or rejected drafts are kept",
    "inputs": "an operation works in place on what the model or the runtime still needs; "
    "float(), to() and contiguous() may return the very tensor",
    "eager": "the kernel's lengths, pages, mask or heads are wrong, whether in a graph or not; "
    "or it keeps a copy of weights that have since changed",
    "replay": "a host value or a kernel choice froze at capture, or replay misses a buffer",
    "mixed_replay": "query offsets or a plan froze at capture; if they must, report UNIFORM_BATCH",
    "padding": "clears_padding is set, and forward leaves padding rows unwritten or NaN",
    "overlap": "a hook rewrites host memory that an earlier step's queued copy has yet to read",
    "determinism": "parts are summed in the order in which they finish, as by atomics; "
    "or scratch memory is read before it is written",
    "workspace": "Support.workspace_bytes is too small for this step, or an index into it is wrong",
    "declared_memory": "users size their cache from the report; take scratch memory from "
    "context.workspace, and count the rest in Support.metadata_bytes",
    "temporaries": "the whole cache is copied or converted, or scratch memory is allocated in "
    "each step; index the pages first, and declare scratch as Support.workspace_bytes",
    "growth": "something is appended at each step, or cached under the step's lengths",
}
"""By check."""

WRONG_LSE = "it is not in natural logarithms, leaves out the scale or a sink, or is not stored"
ROUNDED_LSE = "it passes through the model's dtype; keep it in float32"
OUT_OF_MEMORY = "other processes are using the device, or the backend allocates far too much"
READER_WRITES = "a layer stores its keys and values though extras.writes is false"
NOT_FINITE = "it reads padding, the scratch page or an unused page, or leaves real rows unwritten"
HISTORY = (
    "the step passes when it is run again, so something is left over from earlier ones: a plan "
    "that is reused, a counter, or scratch memory that is not cleared. Or the error is marginal"
)
SHARING = (
    "requests that list the same pages are mishandled: a prefix's end, its members or the merge "
    "of its part; or a request attends before another has written the page"
)
UNSTABLE_BUILD = "a tile size or a number of parts is chosen by timing, or by chance"
IN_ORDER = "page or slot 0 is taken for padding, or pages are taken to be one run"
MOVED_PAGE = "a block table is kept from an earlier step, though one of its entries has changed"
REJECTED = "step.shape.max_seq_len is taken for a request's length, and it is only a bound"

VALUES = {
    Values.LARGE_SCORES: "the softmax, or the merge of its parts, does not subtract the running "
    "maximum, or starts it above -inf; or scores are clamped or rounded below float32, "
    "or a soft cap's tanh overflows",
    Values.EXTREME_SCORES: "the mask or the first maximum is finite, and real scores reach it; "
    "use -inf. Or products overflow float16 before they are scaled",
    Values.LARGE_VALUES: "sums or partial results are kept in half precision; use float32",
    Values.SMALL_VALUES: "a conversion from fp8 flushes subnormal numbers to zero",
    Values.SMALL_WEIGHTS: "the softmax's weights are cast to fp8 without first being scaled up",
    Values.OUT_OF_RANGE: "an fp8 write does not clamp to the dtype's range after scaling, "
    "or does not round to the nearest value",
    Values.EXTREME_GATES: "softplus, SiLU or a ratio of decays overflows, or a norm has no epsilon",
    Values.SMALL_UPDATES: "the state passes through a dtype that is coarser than its own",
}
"""For a step that passes with ordinary values."""

MANY_REQUESTS = "a grid, a buffer or an index is too small for this many requests"
LONG_QUERY = "a prompt of several tiles or chunks is mishandled at their edges"
LONG_CONTEXT = (
    "it takes a long context: splitting or merging it is wrong, a feature is lost on that path, "
    "or a length overflows"
)

OPTIONS = {
    "cache": "an id or an offset overflows 16 or 32 bits; compute addresses in int64",
    "layout": "the cache's strides are assumed; read them, or report a narrower layout",
    "inputs": "the strides of a call's tensors are assumed",
    "model": "something of one layer or group is used for another",
    "tp": "context.spec is already this rank's share",
    "head_dim": "a tile is not masked, or not repeated, to the head's width",
    "num_heads": "heads are mapped to KV heads or to tiles wrongly",
}
"""For a case that passes without that option."""


def failure(check: str, detail: str) -> Failure:
    return Failure(check, detail, CAUSES[check])


def is_vague(found: Failure) -> bool:
    """Whether its cause says no more than its check does."""
    return found.cause.endswith((CAUSES.get(found.check, NOT_FINITE), NOT_FINITE))


def is_named_mistake(found: Failure) -> bool:
    """Whether its cause is an exact match of a likely mistake, which needs no more words."""
    sizes = (MANY_REQUESTS, LONG_QUERY, LONG_CONTEXT)
    guesses = (*sizes, HISTORY, SHARING, IN_ORDER, REJECTED, *VALUES.values())
    return not (is_vague(found) or found.cause.startswith(guesses))
