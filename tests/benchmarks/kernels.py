"""The cases that time one attention layer: the default backend against the fastest peer."""

import functools
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.benchmarks import batches, peers
from tests.benchmarks.forms import workload_for
from tests.benchmarks.workload import Workload

DEFAULT = "default"
AUTO_WORST = (
    *("decode-1x1k", "decode-1x32k", "decode-16x2k", "decode-64x2k", "decode-256x1k"),
    *("decode-skewed", "verify-16x2k", "prefill-4k", "mixed-512"),
)


class Race:
    """One run's cases, by topic. Each batch is measured once, whichever cases it counts in.

    Args:
        seed: What the random batches are drawn from.
        backends: Ours to time beside the default.
        without: Peers to leave out.
    """

    def __init__(self, seed=0, backends=(), without=()):
        self._options = self._seed, self._backends, self._without = seed, backends, without
        self._rows = {}
        drawn = {f"random {name}": shape for name, shape in batches.drawn(seed).items()}
        self.shapes = (
            batches.KERNEL | batches.VARIANT | batches.SPECULATION | batches.SPARSE | drawn
        )
        self._parts = {"auto-worst": AUTO_WORST, "random-worst": [*drawn], "random-mean": [*drawn]}

        def singles(names):
            return {name: functools.partial(self._single, name) for name in names}

        self.topics = {
            "kernel": singles(batches.KERNEL) | {"auto-worst": lambda: self._worst(AUTO_WORST)},
            "variant": singles(batches.VARIANT),
            "speculation": singles(batches.SPECULATION),
            "sparse": singles(batches.SPARSE),
            "random": {
                "random-worst": lambda: self._worst(drawn) | {"seed": seed},
                "random-mean": lambda: self._mean(drawn) | {"seed": seed},
            },
        }

    def build(self, cases, processes):
        """Compile, side by side, the kernels that these cases would compile one by one."""
        names = [name for case in cases for name in self._parts.get(case, [case])]
        theirs, ours = {}, {}
        for name in filter(self.shapes.get, names):
            shape = self.shapes[name]
            ours[name] = name, [*self._ours(shape)]
            for peer in self._peers(shape) | self._writes(shape):
                theirs.setdefault(_variant(peer, shape), (name, [peer]))
        # FA3 takes the longest. A variant that two jobs need is built by one, under a lock.
        jobs = [*sorted(theirs.values(), key=lambda job: "FA3" not in job[1][0]), *ours.values()]
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            for built in [pool.submit(_run_once, self._options, *job) for job in jobs]:
                built.result()

    def _ours(self, shape):
        ours = {DEFAULT: Workload.time_ours}
        if not shape.is_decode:
            ours["default in FULL"] = functools.partial(Workload.time_ours, mode="FULL")
        return ours | {
            f"backend={name}": functools.partial(Workload.time_ours, backend=name)
            for name in self._backends
        }

    def _peers(self, shape):
        return {n: peer for n, peer in peers.for_shape(shape).items() if n not in self._without}

    def _writes(self, shape):
        writes = {} if shape.is_decode else peers.writes_for(shape)
        return {name: write for name, write in writes.items() if name not in self._without}

    def contest(self, name, only=None, copies=None):
        """Each contender's time on one batch, and the error of each that has none."""
        gc.collect()
        shape, times, failed = self.shapes[name], {}, {}
        load, ours = workload_for(shape, copies), self._ours(shape)
        # Ours go first, while the new tokens are not yet in the cache.
        for contender, run in (ours | self._writes(shape) | self._peers(shape)).items():
            if only and contender not in only:
                continue
            try:
                if contender not in ours:
                    if load.shape != shape.for_peers:
                        load = Workload(shape.for_peers, load.copies)
                    load.store()
                times[contender] = run(load)
            except Exception as error:
                failed[contender] = f"{type(error).__name__}: {error}"[:2000]
        return times, failed

    def _row(self, name):
        if name not in self._rows:
            shape, (times, failed) = self.shapes[name], self.contest(name)
            print(f"  {name} ({shape})\n    {_in_words(times, failed)}")
            row = {"all_us": times} | ({"failed": failed} if failed else {})
            peer = min(self._peers(shape).keys() & times, key=times.get, default=None)
            if peer and DEFAULT in times:
                row |= {"ours_us": times[DEFAULT], "peer_us": times[peer], "peer": peer}
                writes = [times[each] for each in self._writes(shape) if each in times]
                if writes and name != "mixed-512":  # whose goal is set against attention alone
                    row |= {"peer_us": times[peer] + min(writes), "peer": f"{peer} + write"}
            self._rows[name] = row
        return self._rows[name]

    def _single(self, name):
        if "peer" not in (row := self._row(name)):
            raise RuntimeError(f"{name} has no ratio: {row.get('failed')}")
        return row

    def _all(self, names):
        for name in names:
            self._row(name)  # all are printed, even if one has no ratio
        return [{"name": n, "batch": str(self.shapes[n]), **self._single(n)} for n in names]

    def _worst(self, names):
        row = min(self._all(names), key=lambda row: row["peer_us"] / row["ours_us"])
        return row | {"peer": f"{row['peer']}, {row['name']}"}

    def _mean(self, names):
        rows = self._all(names)
        for row in rows:
            print(summary(row["name"], row))
        times = {
            key: statistics.geometric_mean(row[key] for row in rows)
            for key in ("ours_us", "peer_us")
        }
        return times | {"peer": "the fastest for each", "shapes": rows}


def summary(name, row):
    ours, peer = row["ours_us"], row["peer_us"]
    failed = f" (failed: {', '.join(row['failed'])})" if "failed" in row else ""
    return f"{name:22}{ours:12.1f} us {peer:12.1f} us {peer / ours:6.2f}x  {row['peer']}{failed}"


def _in_words(times, failed):
    errors = "".join(f"\n    {name} failed: {error[:400]}" for name, error in failed.items())
    return ", ".join(f"{name} {us:.1f}" for name, us in times.items()) + errors


def _variant(peer, shape):
    """What decides which kernels a peer compiles."""
    spec = shape.spec
    if peer == "XQA" or peer == "our write":
        return peer, spec, shape.page_size, shape.kv_dtype, shape.drafts
    family = peer if spec.latent or shape.parents else peer.split()[0]
    return family, spec.head_dim, bool(spec.window), shape.kv_dtype


def _run_once(options, name, contenders):
    start = time.perf_counter()
    _, failed = Race(*options).contest(name, contenders, copies=1)
    seconds = time.perf_counter() - start
    print(f"built {', '.join(contenders)} for {name} in {seconds:.0f} s{_in_words({}, failed)}")
    gc.collect()
    torch.cuda.empty_cache()
