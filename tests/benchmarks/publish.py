"""Redraw the manual's tables and chart from the saved results."""

import json
import math
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "docs/benchmarks"

# What each case times, and the least ratio of the peer's time to ours that it should reach.
CASES = {
    "decode-1x1k": ("Decode, 1 request of 1k", 1.05),
    "decode-1x32k": ("Decode, 1 of 32k", 0.97),
    "decode-16x2k": ("Decode, 16 of 2k", 0.97),
    "decode-64x2k": ("Decode, 64 of 2k", 0.95),
    "decode-256x1k": ("Decode, 256 of 1k", 0.95),
    "decode-256x200": ("Decode, 256 of 200", 0.95),
    "decode-skewed": ("Decode, 1 of 32k and 63 of 512", 3.0),
    "verify-16x2k": ("4 tokens each, 16 of 2k", 1.0),
    "mixed-512": ("512 new tokens and 32 decodes, all at 2k", 1.15),
    "decode-fp8-64x2k": ("Decode, fp8 cache, 64 of 2k", 0.95),
    "decode-fp8-4x32k": ("Decode, fp8 cache, 4 of 32k", 1.05),
    "decode-shared-64x8k": ("Decode, 64 that share 8k", 1.0),
    "decode-shared-16x32k": ("Decode, 16 that share 32k", 1.0),
    "decode-shared-groups": ("Decode, 64 over four prefixes of 8k, 8 with none", 1.0),
    "decode-d512-16x4k": ("Decode, heads of 512, 16 of 4k", 0.75),
    "prefill-512": ("Prefill of 512", 0.9),
    "prefill-1500": ("Prefill of 1,500", 0.95),
    "prefill-4k": ("Prefill of 4k", 0.95),
    "prefill-ragged": ("Prefill, 8 prompts of 200 to 1,800", 0.95),
    "prefill-2k-at-32k": ("Prefill, 2k new tokens at 32k", 0.95),
    "prefill-d256-4k": ("Prefill of 4k, heads of 256", 0.95),
    "mla-64x4k": ("MLA decode, 64 of 4k", 0.95),
    "mla-decode-16h-skewed": ("MLA decode, 1 of 32k and 63 of 512", 1.15),
    "mla-prefill-16h-4k": ("MLA prefill of 4k", 0.9),
    "auto-worst": ("The default backend's worst of those nine", 0.9),
    "random-worst": ("The worst of 24 random batches", 0.9),
    "random-mean": ("The geometric mean of 24 random batches", 1.0),
    "verify-ragged": ("1 to 4 tokens each, 32 of 2k", 1.0),
    "verify-tree": ("A tree of 16 tokens each, 16 of 2k", 0.95),
    "sparse-16x32k": ("Sparse MLA decode with its indexer, 16 of 32k", 1.8),
    "decode-d64-32x4k": ("Decode, heads of 64, 32 of 4k", 0.9),
    "decode-d256-16x2k": ("Decode, heads of 256, 16 of 2k", 0.9),
    "decode-window-64x8k": ("Decode, a window of 1k, 64 of 8k", 0.9),
    "prefill-d64-4k": ("Prefill of 4k, heads of 64", 0.9),
    "prefill-window-4k": ("Prefill of 4k, a window of 1k", 0.9),
    "prefill-fp8-2k-at-8k": ("Prefill, fp8 cache, 2k new tokens at 8k", 0.9),
    "prefill-16k": ("Prefill of 16k", 0.9),
    "host-64": ("Host time of a step, 64 requests", 1.2),
    "host-64-long": ("Host time, 64 requests of 32k in three groups", 0.85),
    "host-1024": ("Host time, 1,024 requests", 0.7),
    "host-64-array": ("Host time, 64 requests, a NumPy page table", 0.85),
    "step-1": ("Llama-1B decode step, batch 1", 1.15),
    "step-32": ("Llama-1B decode step, batch 32", 2.8),
    "step-1-compiled": ("Llama-1B decode step, batch 1, compiled", 1.3),
    "first-token": ("Llama-1B prefill of 1,000 tokens", 2.0),
    "generate-64": ("Llama-1B, 128 tokens for 64 prompts", 12),
    "hybrid-8": ("Nemotron-9B, 128 tokens for 8 prompts", 1.5),
    "nemotron-prefill": ("Nemotron-9B prefill of 2,048 tokens", 0.9),
    "nemotron-decode-1": ("Nemotron-9B decode step, batch 1", 1.0),
    "nemotron-decode-32": ("Nemotron-9B decode step, batch 32", 1.0),
    "nemotron-mixed": ("Nemotron-9B, a prompt of 128 among 31 decodes", 0.7),
    "nemotron-verify": ("Nemotron-9B, 8 requests with 3 drafts each", 0.7),
    "nemotron-stream": ("Nemotron-9B, 128 requests through 16 slots", 1.17),
    "qwen3-next-prefills": ("12 layers of Qwen3-Next, 16 prompts of 128", 0.85),
    "vllm-64": ("Qwen3-8B in vLLM, 128 tokens for 64 prompts", 0.98),
    "vllm-skewed": ("Qwen3-8B in vLLM, decode, 1 of 32k and 63 of 512", 1.0),
    "vllm-shared": ("Qwen3-8B in vLLM, decode, 64 that share 8k", 1.3),
}


def duration(us):
    us = float(f"{us:.3g}")  # so that 999.9 ms is written as a second
    scale, unit = (1e6, "s") if us >= 1e6 else (1e3, "ms") if us >= 1e3 else (1, "µs")
    return f"{us / scale:#.3g}".rstrip(".") + f" {unit}"


def ratio(row):
    return row["peer_us"] / row["ours_us"]


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def case_table(rows):
    def line(name, row):
        what, goal = CASES[name]
        times = duration(row["ours_us"]), row["peer"], duration(row["peer_us"])
        verdict = f"{goal:g}" if ratio(row) >= goal else f"**{goal:g}, missed**"
        return f"`{name}`", what, *times, f"{ratio(row):.2f}", verdict

    headings = ["Case", "", "attnreg", "Peer", "Its time", "Ratio", "Goal"]
    return table(headings, [line(name, row) for name, row in rows.items()])


def other_table(rows):
    def against(what, slow, fast):
        return what, f"{duration(slow)} against {duration(fast)}: {slow / fast:.2f} times"

    step, first = rows["step-1"], rows["first-token"]
    alone = step["all_us"]["one step, ours"]
    lines = [
        ("`step-1` on an idle device, the host's work not hidden", duration(alone)),
        against(
            "transformers' step with no graph, against that",
            step["all_us"]["transformers, eager"],
            alone,
        ),
        against(
            "`first-token` in `NONE`, against `PIECEWISE`",
            first["all_us"]["NONE"],
            first["ours_us"],
        ),
        (
            "`generate-64` on an `Engine` that is already built",
            duration(rows["generate-64"]["all_us"]["Engine"]),
        ),
    ]
    stream = rows["nemotron-stream"]["all_us"]
    for waits, what in (("a step behind", "read a step behind"), ("never", "never read")):
        times = (stream[f"{mode}, waits {waits}"] for mode in ("FULL_DECODE_ONLY", "FULL"))
        lines.append(against(f"`nemotron-stream`'s two modes, with tokens {what}", *times))
    return table(["", "Time"], lines)


def shape_table(figures):
    lines = [
        (
            *(shape[key] for key in ("heads", "page_size", "batch")),
            duration(shape["us"]),
            f"{shape['bytes'] / shape['us'] / 1e6:.2f} TB/s",
        )
        for shape in figures["shapes"]
    ]
    return table(["Query / KV heads", "Page", "Requests and lengths", "A layer", "Rate"], lines)


def capture_table(figures):
    lines = [
        (
            f"`{mode}`",
            cost["graphs"],
            f"{cost['seconds']:.2f} s",
            f"{cost['bytes'] / 2**20:.0f} MiB",
        )
        for mode, cost in figures["capture"].items()
    ]
    return table(["Mode", "Graphs", "Warm-up and capture", "Device memory"], lines)


def chart(rows):
    """One bar a case, from a ratio of 1, on a logarithmic axis."""
    ourselves = (*CASES, "our ")
    rows = {name: row for name, row in rows.items() if not row["peer"].startswith(ourselves)}

    def x(value):
        return round(400 + 70 * math.log2(value), 1)

    bottom = 50 + 22 * len(rows)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="370" y="22" text-anchor="middle" font-weight="bold">'
        "How many times as fast as its peer attnreg is, on an H100</text>",
    ]
    for tick in (0.5, 1, 2, 4, 8, 16):
        colour = "#444" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x(tick)} 38V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for index, (name, row) in enumerate(rows.items()):
        y, (left, right) = 46 + 22 * index, sorted((x(1), x(ratio(row))))
        colour = "#2a6fb0" if ratio(row) >= 1 else "#c8742b"
        parts += [
            f'<text x="315" y="{y + 12}" text-anchor="end">{CASES[name][0]}</text>',
            f'<rect x="{left}" y="{y}" width="{right - left:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{right + 5:.1f}" y="{y + 12}">{ratio(row):.2f}</text>',
        ]
    size = f'viewBox="0 0 740 {bottom + 28}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def published(saved=SAVED):
    """Each generated file with the text that it should have."""
    rows = {row["case"]: row for row in json.loads((saved / "results.json").read_bytes())}
    figures = json.loads((saved / "figures.json").read_bytes())
    page = ROOT / "docs/performance.md"
    tables = iter(
        [case_table(rows), shape_table(figures), other_table(rows), capture_table(figures)]
    )
    text = re.sub(r"(?m)(^\|.*\n)+", lambda _: next(tables) + "\n", page.read_text("utf-8"))
    return {page: text, SAVED / "chart.svg": chart(rows)}


if __name__ == "__main__":
    for path, text in published().items():
        path.write_text(text, "utf-8")
