"""How steps have run."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Stats:
    """A runner's counts.

    Attributes:
        steps: Steps under `"FULL"`, `"PIECEWISE"` and `"NONE"`.
        reasons: Steps by why they were eager, kept out of a full graph, not compiled, or waited.
        tokens: Real tokens run.
        padding_tokens: Padding tokens run.
        graphs: Graphs captured, each piece counted.
        capture_seconds: Time spent on warm-up and capture.
        compile_seconds: Time spent on tracing and compiling, before that.
        compilations: Distinct pieces compiled, or loaded from the compiler's cache.
        compiled_steps: Steps that ran compiled code.
        not_compiled: Why the model, or some of its graphs, could not be compiled.
        graph_pool_bytes: The memory pool that the graphs share, as measured after capture.
        buffer_bytes: The buffers that hold the model's inputs and outputs.
    """

    steps: dict[str, int] = field(default_factory=lambda: {"FULL": 0, "PIECEWISE": 0, "NONE": 0})
    reasons: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    padding_tokens: int = 0
    graphs: int = 0
    capture_seconds: float = 0.0
    compile_seconds: float = 0.0
    compilations: int = 0
    compiled_steps: int = 0
    not_compiled: list[str] = field(default_factory=list)
    graph_pool_bytes: int = 0
    buffer_bytes: int = 0

    @property
    def padding_waste(self) -> float:
        """The share of all tokens run that were padding."""
        return self.padding_tokens / max(1, self.tokens + self.padding_tokens)

    def _reset_start(self) -> None:
        self.graphs = self.compilations = self.graph_pool_bytes = self.buffer_bytes = 0
        self.capture_seconds = self.compile_seconds = 0.0
        self.not_compiled = []

    def reset_steps(self) -> None:
        """Start the counts of steps afresh. What is known of start-up stays."""
        self.steps, self.reasons = dict.fromkeys(self.steps, 0), Counter()
        self.tokens = self.padding_tokens = self.compiled_steps = 0
