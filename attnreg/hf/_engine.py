"""Greedy generation through a plan: a worked example and a test bed, not a server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch

from attnreg._contract.cache import Cache
from attnreg._contract.driver import Driver
from attnreg._errors import ConfigError, ModelError
from attnreg._metadata.batch import Batch, HostInts, IntArray
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.plan import Plan
from attnreg._resolver.resolve import resolve
from attnreg._runner.inputs import TokenInput
from attnreg._runner.runner import Runner
from attnreg.hf._adapter.model import AdaptedModel
from attnreg.hf._adapter.modules import row_error
from attnreg.hf._job import Job, check_ids
from attnreg.hf._scheduler import Scheduler, Turn
from attnreg.hf._sizing import default_pages, make_config

Prompts: TypeAlias = Sequence[HostInts]

# By the cache's dtype. Rounding adds up over a deep model; a wrong computation is far above it.
TOLERANCE = {"float32": 5e-3, "float16": 0.05, "bfloat16": 0.25}
FP8_TOLERANCE = 0.5


@dataclass(frozen=True)
class Generation:
    """What `generate` returns.

    Attributes:
        token_ids: Each prompt's new tokens, with the end token if one came.
        steps: Steps under `"FULL"`, `"PIECEWISE"` and `"NONE"`.
        plan: The plan that they ran under.
    """

    token_ids: list[list[int]]
    steps: dict[str, int]
    plan: Plan


class Engine:
    """A transformers model with its plan, cache and graphs, ready for any number of calls.

    It shares the model's weights, runs it in evaluation mode, and never changes it.

    Args:
        model: A causal language model on one device.
        fit: Prompts and `max_new_tokens`. Limits, capture sizes and the cache that are not given
            then follow from that one job.
        num_pages: The cache's size. By default it holds the largest batch, within half of the
            device's free memory.
        registry: By default, the installed plugins.
        driver: By default, one for the model's device.
        **config: The fields of `attnreg.Config`. The device and the dtype are the model's.

    Attributes:
        plan: What was resolved.
        runner: What runs it. It returns hidden states.
        num_pages: Page ids run from 0 up to this.

    Raises:
        ModelError: The model cannot be run correctly.
    """

    def __init__(
        self,
        model: Any,
        *,
        fit: tuple[Prompts, int] | None = None,
        num_pages: int | None = None,
        registry: Registry | None = None,
        driver: Driver | None = None,
        **config: Any,
    ) -> None:
        self._model = adapted = AdaptedModel(model)
        device = adapted.device
        job = Job.of(*fit, adapted.vocab_size) if fit else None
        wanted = make_config(adapted, config, job)
        if driver is None and wanted.device.platform != device.type:
            raise ConfigError(f"device is {wanted.device.name}, and the model is on {device}")
        wanted = replace(wanted, uncapturable=adapted.split(wanted.step_tokens))
        registry = registry_or_installed(registry)
        self.plan = resolve(adapted.layers, wanted, registry=registry)
        self.num_pages = default_pages(self.plan, device, job) if num_pages is None else num_pages
        with torch.accelerator.device_index(device.index if device.type != "cpu" else None):
            self.runner = Runner(
                self.plan,
                adapted.forward,
                Cache.allocate(self.plan, self.num_pages, device=device),
                inputs={"token_ids": TokenInput(torch.int64)},
                mixers=adapted.mixers,
                registry=registry,
                driver=driver,
            )
        try:
            self._check_against_transformers()
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Prompts, *, max_new_tokens: int) -> Generation:
        """Continue each list of token ids greedily, up to the model's end token if one comes.

        Raises:
            StepError: A prompt is empty, too long, or has an id outside the vocabulary.
        """
        job = Job.of(prompts, max_new_tokens, self._model.vocab_size)
        scheduler = Scheduler(job, self.plan, self.num_pages, self._model.end_tokens)
        before = dict(self.runner.stats.steps)
        while turn := scheduler.next_turn():
            if turn.slots.size:
                scheduler.accept(turn, self._sample(turn))
            else:
                self.runner.run(turn.batch, token_ids=turn.token_ids)
        steps = {mode: count - before[mode] for mode, count in self.runner.stats.steps.items()}
        return Generation(scheduler.results, steps, self.plan)

    @torch.inference_mode()
    def step(
        self, batch: Batch, token_ids: HostInts | torch.Tensor, *, rows: HostInts | None = None
    ) -> torch.Tensor:
        """Queue one step of the caller's own making. Nothing is read back from the device.

        Args:
            batch: Its requests. Their pages and slots last until the next `generate`.
            token_ids: Their new tokens, packed. A tensor must be int64, on the model's device
                and within the vocabulary.
            rows: Which of the tokens to give logits for; by default, all.

        Returns:
            `[rows, vocabulary]` logits.
        """
        if not isinstance(token_ids, torch.Tensor):
            token_ids = check_ids("token_ids", token_ids, self._model.vocab_size)
        if rows is not None:
            rows = check_ids("rows", rows, len(token_ids))
        hidden = self.runner.run(batch, token_ids=token_ids)
        if rows is not None:
            hidden = hidden[torch.from_numpy(rows).to(hidden.device, non_blocking=True)]
        return self._model.logits(hidden)

    def close(self) -> None:
        """Release the graphs and their buffers. The cache goes with this object."""
        self.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _sample(self, turn: Turn) -> IntArray:
        """Within a turn, tokens are fed back on the device, which so never waits for the host."""
        batch = turn.batch
        sampled = [self.step(batch, turn.token_ids, rows=turn.rows).argmax(dim=-1)]
        for ahead in range(1, turn.steps):
            later = replace(batch, computed_lens=np.add(batch.computed_lens, ahead))
            sampled.append(self.step(later, sampled[-1]).argmax(dim=-1))
        return torch.stack(sampled, dim=1).cpu().numpy()

    def _check_against_transformers(self) -> None:
        """Run the sample prompt in chunks, as a last guard against what no probe has shown."""
        model, config, page_size = self._model, self.plan.config, self.plan.page_size
        sample = model.sample[: min(config.max_seq_len, self.num_pages * page_size)]
        table, chunk = [list(range(-(-len(sample) // page_size)))], min(2, config.step_tokens)
        logits = []
        for start in range(0, len(sample), chunk):
            tokens = sample[start : start + chunk]
            logits.append(self.step(Batch([len(tokens)], [start], table, [0]), tokens))
        error = float(row_error(torch.cat(logits), model.sample_logits[: len(sample)]))
        if not error <= TOLERANCE.get(config.kv_dtype, FP8_TOLERANCE):
            backends = ", ".join(self.plan.workspaces)
            raise ModelError(
                f"cannot run {model.name}: through {backends}, its logits for a sample prompt "
                f"differ from those of its own eager attention by {error:.1%}"
            )
        self.runner.stats.reset_steps()


def generate(model: Any, prompts: Prompts, *, max_new_tokens: int, **config: Any) -> Generation:
    """Resolve, capture, continue each prompt greedily, and release everything.

    The model is left as it was. To capture once for many calls, use an `Engine`.

    Args:
        model: A causal language model on one device.
        prompts: Lists of token ids.
        max_new_tokens: The most tokens to add to each. The model's end token stops one sooner.
        **config: As for `Engine`. Limits that are not given follow from the prompts.
    """
    with Engine(model, fit=(prompts, max_new_tokens), **config) as engine:
        return engine.generate(prompts, max_new_tokens=max_new_tokens)
