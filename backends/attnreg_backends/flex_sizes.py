"""The sizes of the flex backend's buffers. The plugin's report reads this, so it loads no torch."""

from attnreg import AttentionSpec, Config

PAGE = 16


def sizes(config: Config, spec: AttentionSpec) -> tuple[int, int, int]:
    """The tokens of a round, those of a step in whole rounds, and the pages that a token sees."""
    round_tokens = 16 if config.device.platform == "cpu" else 256
    keys = min(spec.window or config.max_seq_len, config.max_seq_len)
    return round_tokens, -(-config.step_tokens // round_tokens) * round_tokens, keys // PAGE + 2
