"""Start-up times for the Llama-3.2-1B shape: `python -m tests.benchmarks.startup`.

Each start is a new process. The cold one finds Inductor's cache empty, and fills it for the warm
one. The uncompiled start goes first, so that neither pays for the attention kernels. A warm start
should make no tuning trials.
"""

import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

OPTIONS = {"backend": "triton", "max_seqs": 256, "max_tokens": 2048, "max_seq_len": 2048}


def start(compiled):
    import torch
    from torch._dynamo.utils import counters

    from attnreg.hf import Engine
    from tests.support.models import llama_1b

    model = llama_1b()
    torch.cuda.synchronize()
    began = time.perf_counter()
    with Engine(model, compile=compiled, strict=True, num_pages=1024, **OPTIONS) as engine:
        torch.cuda.synchronize()
        total, stats = time.perf_counter() - began, engine.runner.stats
    return {
        "total_s": round(total, 1),
        "compile_s": round(stats.compile_seconds, 1),
        "capture_s": round(stats.capture_seconds, 1),
        "compilations": stats.compilations,
        "tuning_trials": counters["inductor"]["coordesc_tuning_bench"],
        "graphs": stats.graphs,
    }


def main():
    with tempfile.TemporaryDirectory() as cache:
        # Inductor would move Triton's cache into its own, unless that has a place already.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/inductor"
        os.environ["TRITON_CACHE_DIR"] = f"{cache}/triton"
        for name, compiled in (("uncompiled", False), ("cold", True), ("warm", True)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times = process.submit(start, compiled).result()
            print(json.dumps({"start": name, **times}), flush=True)


if __name__ == "__main__":
    main()
