"""The token counts that graphs are captured at."""

from dataclasses import dataclass

from attnreg._errors import PlanError
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode

# Above this a step is bound by arithmetic, and padding costs more than launches do.
LARGEST_DEFAULT_MIXED_SIZE = 4096


@dataclass(frozen=True)
class Sizes:
    decode: tuple[int, ...]
    ragged: tuple[int, ...]
    mixed: tuple[int, ...]
    warnings: tuple[str, ...]


def capture_sizes(config: Config, mode: GraphMode, breaks: int, takes_ragged: bool) -> Sizes:
    """Sizes for `mode`, where piecewise graphs break `breaks` times."""
    decode = _decode_sizes(config) if mode.has_decode_graphs else ()
    mixed = _mixed_sizes(config) if mode.mixed_mode is not GraphMode.NONE else ()
    has_ragged = decode and takes_ragged and config.speculative_tokens
    ragged = _ragged_sizes(config, decode, len(decode) + len(mixed)) if has_ragged else ()
    warnings = [
        f"{name} above {used[-1]} tokens were cut to that, the largest such step"
        for name, asked, used in (
            ("decode_sizes", config.decode_sizes, decode),
            ("ragged_sizes", config.ragged_sizes, ragged),
            ("mixed_sizes", config.mixed_sizes, mixed),
        )
        if asked and used and asked[-1] > used[-1]
    ]
    budget = graph_budget(config)
    mixed_cost = breaks + 1 if mode.mixed_mode is GraphMode.PIECEWISE else 1
    if budget is not None and len(decode + ragged) + len(mixed) * mixed_cost > budget:
        wanted = len(decode + ragged + mixed)
        decode, mixed = _fit(decode, mixed, mixed_cost, budget)
        ragged = _thin(ragged, budget - len(decode) - len(mixed) * mixed_cost)
        warnings.append(
            f"capture sizes were thinned from {wanted} to {len(decode + ragged + mixed)} to fit "
            f"the budget of {config.device.max_graphs} graphs on {config.device.name}"
        )
    return Sizes(decode, ragged, mixed, tuple(warnings))


def graph_budget(config: Config) -> int | None:
    """The graphs that each variant may have."""
    most = config.device.max_graphs
    return None if most is None else most // (1 + len(config.variants))


def _decode_sizes(config: Config) -> tuple[int, ...]:
    query_len = config.query_len
    most = config.decode_tokens // query_len
    if config.decode_sizes:
        requests = {min(-(-size // query_len), most) for size in config.decode_sizes} | {most}
    else:
        requests = _ladder(config, most)
    return tuple(count * query_len for count in sorted(requests))


def _ragged_sizes(config: Config, decode: tuple[int, ...], others: int) -> tuple[int, ...]:
    """By default there are no more of them than of the `others`, so capture at most doubles."""
    most = config.ragged_tokens
    if (asked := config.ragged_sizes) is not None:
        return tuple(sorted({min(size, most) for size in (*asked, most)})) if asked else ()
    ladder = _ladder(config, most)
    is_too_many = config.decode_sizes or len(ladder) > others
    return (*decode[:-1], most) if is_too_many else tuple(sorted(ladder))


def _mixed_sizes(config: Config) -> tuple[int, ...]:
    most = min(config.step_tokens, config.max_seqs * config.max_seq_len)
    if config.mixed_sizes:
        return tuple(sorted({min(size, most) for size in config.mixed_sizes}))
    largest = min(most, max(LARGEST_DEFAULT_MIXED_SIZE, config.decode_tokens))
    return tuple(sorted(_ladder(config, largest)))


def _ladder(config: Config, largest: int) -> set[int]:
    """1, 2, 4, 8, 16, 24, 32, then four rungs to each doubling: at most a fifth is padding."""
    sizes, size = {largest}, 1
    while size < largest:
        sizes.add(size)
        octave = 1 << (size.bit_length() - 1)
        # Graphs on the CPU are there to find faults, so few will do.
        size += size if size < 8 or config.device.platform == "cpu" else max(8, octave // 4)
    return sizes


def _fit(
    decode: tuple[int, ...], mixed: tuple[int, ...], mixed_cost: int, budget: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Thin the mixed sizes first: they cost the most graphs and run the fewest steps."""
    mixed = _thin(mixed, max(1, (budget - len(decode)) // mixed_cost))
    room = budget - len(mixed) * mixed_cost
    if room < bool(decode):
        raise PlanError(f"a budget of {budget} graphs a variant cannot hold even the largest size")
    return _thin(decode, room), mixed


def _thin(sizes: tuple[int, ...], count: int) -> tuple[int, ...]:
    """`count` evenly spread sizes, the largest among them."""
    if len(sizes) <= count:
        return sizes
    return tuple(sizes[rank * len(sizes) // count - 1] for rank in range(1, count + 1))
