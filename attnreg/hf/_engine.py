"""Greedy generation through a plan: a worked example and a test bed, not a server."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np
import torch

from attnreg._contract.cache import Cache
from attnreg._contract.driver import Driver
from attnreg._errors import AttnregWarning, ConfigError, ModelError, StepError
from attnreg._metadata.batch import Batch, HostInts, IntArray
from attnreg._registry.registry import Registry, registry_or_installed
from attnreg._resolver.measurements import Measurements
from attnreg._resolver.plan import Plan
from attnreg._resolver.resolve import resolve
from attnreg._runner.runner import Runner
from attnreg._specs.config import Config
from attnreg._specs.validate import check_count
from attnreg.hf._adapter.model import AdaptedModel
from attnreg.hf._adapter.modules import row_error
from attnreg.hf._changes import ModelWatch
from attnreg.hf._job import Job, check_ids
from attnreg.hf._runner import Drafting, ModelRunner
from attnreg.hf._scheduler import Scheduler, Turn
from attnreg.hf._settings import warn_of_generation_config, warn_of_model_settings
from attnreg.hf._sizing import default_pages, draft_config, make_config, with_draft_model

Prompts: TypeAlias = Sequence[HostInts]
P = ParamSpec("P")
R = TypeVar("R")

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
        drafted: The draft tokens that were verified.
        accepted: Those that were right.
    """

    token_ids: list[list[int]]
    steps: dict[str, int]
    plan: Plan
    drafted: int = 0
    accepted: int = 0


def _guarded(
    method: "Callable[Concatenate[Engine, P], R]",
) -> "Callable[Concatenate[Engine, P], R]":
    """Let in one thread at a time, and none once the model is seen to have changed."""

    @functools.wraps(method)
    def guarded(engine: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with engine._lock:
            engine._check_open()
            if change := engine._watch.poll():
                raise StepError(f"{change}; call the engine's recapture()")
            return method(engine, *args, **kwargs)

    return guarded


class Engine:
    """A transformers model with its plan, cache and graphs, ready for any number of calls.

    It shares the model's weights, runs it in evaluation mode, and never changes it. Calls from
    several threads run one after another.

    Args:
        model: A causal language model on one device. It may be compiled, or wrapped by PEFT.
        fit: Prompts and `max_new_tokens`. Limits, capture sizes and the cache that are not given
            then follow from that one job.
        num_pages: The cache's size. By default it holds the largest batch, within half of the
            device's free memory.
        draft_model: A smaller model of the same tokenizer, on the same device, whose greedy tokens
            `generate` takes as drafts. `speculative_tokens` is then 3 unless given.
        registry: By default, the installed plugins.
        driver: By default, one for the model's device.
        measurements: As for `attnreg.resolve`.
        **config: The fields of `attnreg.Config`. The device and the dtype are the model's.

    Attributes:
        plan: What was resolved.
        num_pages: Page ids run from 0 up to this.

    Raises:
        ModelError: The model cannot be run correctly.
    """

    _drafting: Drafting | None = None

    def __init__(
        self,
        model: Any,
        *,
        fit: tuple[Prompts, int] | None = None,
        num_pages: int | None = None,
        draft_model: Any = None,
        registry: Registry | None = None,
        driver: Driver | None = None,
        measurements: Measurements | None = None,
        **config: Any,
    ) -> None:
        self._source, self._draft_source, self._driver = model, draft_model, driver
        self._options = config if draft_model is None else with_draft_model(config)
        self._drafter: Engine | None = None
        self._registry, self._measurements = registry_or_installed(registry), measurements
        self._given_pages = None if num_pages is None else check_count("num_pages", num_pages)
        self._lock, self._closed = threading.RLock(), False
        self._runner: ModelRunner | None = None
        adapted = AdaptedModel(model)
        self._job = Job.of(*fit, adapted.vocab_size) if fit else None
        self._capture(adapted, self._resolve(adapted), None)

    @property
    def runner(self) -> Runner:
        """What runs the plan. It returns hidden states. `recapture` makes a new one."""
        return self._live_runner()

    def generate(self, prompts: Prompts, *, max_new_tokens: int) -> Generation:
        """Continue each list of token ids greedily, up to the model's end token if one comes.

        If the model has changed since capture, this warns and calls `recapture` first. It also
        warns of settings in the model's generation config that it does not apply.

        Raises:
            StepError: A prompt is empty, too long, or has an id outside the vocabulary.
        """
        with self._lock:
            self._check_open()
            if change := self._watch.search() or (self._drafter and self._drafter._watch.search()):
                message = f"{change}, so the engine captures its graphs again"
                warnings.warn(message, AttnregWarning, stacklevel=2)
                self.recapture()
            job = Job.of(prompts, max_new_tokens, self._model.vocab_size)
            warn_of_generation_config(self._source.generation_config)
            return self._run(job)

    @_guarded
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

        Raises:
            StepError: The batch is not valid, or the model is seen to have changed since capture.
        """
        if not isinstance(token_ids, torch.Tensor):
            token_ids = check_ids("token_ids", token_ids, self._model.vocab_size)
        if rows is not None:
            rows = check_ids("rows", rows, len(token_ids))
        hidden, logits = self._live_runner().run_with_head(batch, token_ids)
        if logits is not None and _are_last_tokens(rows, batch, len(hidden), len(logits)):
            return logits.clone()  # the next step overwrites the graph's
        return self._logits(hidden, rows)

    def recapture(self) -> None:
        """Adapt the model as it is now, resolve and capture again.

        If the plan and the device are the same, the cache and its contents stay. Otherwise there is
        a new, empty cache. If this fails, a later call may still succeed.
        """
        with self._lock:
            self._check_open()
            model = AdaptedModel(self._source)
            plan = self._resolve(model)
            is_same = (plan, model.device) == (self.plan, self._model.device)
            cache = self._runner.cache if self._runner and is_same else None
            self._stop()
            if cache is None:
                self._runner = None  # lets go of the old cache, to make room for the new one
            self._capture(model, plan, cache)

    def close(self) -> None:
        """Release the graphs and their buffers. The cache goes with this object."""
        with self._lock:
            self._closed = True
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StepError("close() has been called")

    def _live_runner(self) -> ModelRunner:
        if self._runner is None:
            raise StepError("the last recapture() failed; call it again")
        return self._runner

    def _config_for(self, model: AdaptedModel) -> Config:
        return make_config(model, self._options, self._job)

    def _resolve(self, model: AdaptedModel) -> Plan:
        config = self._config_for(model)
        if self._driver is None and config.device.torch_type != model.device.type:
            raise ConfigError(f"device is {config.device.name}, and the model is on {model.device}")
        if model.device.type != "cpu" and config.device.index not in (None, model.device.index):
            wanted = config.device.torch_device
            raise ConfigError(f"device is {wanted}, and the model is on {model.device}")
        config = replace(config, uncapturable=model.split(config.step_tokens))
        warn_of_model_settings(self._source, model.declared, config)
        plan = resolve(
            model.layers, config, registry=self._registry, measurements=self._measurements
        )
        model.follow(plan)
        return plan

    def _capture(self, model: AdaptedModel, plan: Plan, cache: Cache | None) -> None:
        device = model.device
        with torch.accelerator.device_index(device.index if device.type != "cpu" else None):
            if cache is None:
                given, models = self._given_pages, 1 if self._draft_source is None else 2
                self.num_pages = (
                    default_pages(plan, device, self._job, models) if given is None else given
                )
                cache = Cache.allocate(plan, self.num_pages, device=device)
            self._runner = ModelRunner(
                plan, model, cache, self._drafting, registry=self._registry, driver=self._driver
            )
        self.plan, self._model, self._watch = plan, model, ModelWatch(self._source)
        try:
            self._check_against_transformers()
            if self._draft_source is not None:
                self._drafter = _DraftEngine(self._draft_source, self)
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        self._watch.expire("the last recapture() failed")
        if self._runner:
            self._runner.close()
        if drafter := self._drafter:
            self._drafter = None
            drafter.close()

    @torch.inference_mode()
    def _run(self, job: Job) -> Generation:
        model, drafter = self._model, self._drafter
        limits = (self.plan, self.num_pages, model.end_tokens, model.device)
        scheduler = Scheduler(job, *limits, has_draft_model=drafter is not None)
        before = dict(self.runner.stats.steps)
        while turn := scheduler.next_turn():
            if drafter and turn.needs_drafts:
                drafts, sampled = self._speculate(turn, drafter.runner)
                scheduler.accept(turn._replace(drafts=drafts), sampled)
            elif turn.slots.size:
                scheduler.accept(turn, self._sample(turn))
            else:
                self._follow(turn.batch, turn.token_ids)
                self.runner.run(turn.batch, token_ids=turn.token_ids)
        for engine in filter(None, (self, drafter)):
            engine.runner.synchronize()  # the device may have found a fault in the last steps
        steps = {mode: count - before[mode] for mode, count in self.runner.stats.steps.items()}
        return Generation(
            scheduler.results, steps, self.plan, scheduler.drafted, scheduler.accepted
        )

    def _sample(self, turn: Turn) -> IntArray:
        """Within a turn, tokens are fed back on the device, which so never waits for the host."""
        batch, sampled = turn.batch, []
        token_ids: IntArray | torch.Tensor = turn.token_ids
        for _ in range(turn.steps):
            self._follow(batch, token_ids)
            sampled.append(token_ids := self._greedy(batch, token_ids, turn.rows))
            batch = replace(batch, computed_lens=np.add(batch.computed_lens, 1))
        return torch.stack(sampled, dim=1).cpu().numpy()

    def _speculate(self, turn: Turn, drafter: Runner) -> tuple[IntArray, IntArray]:
        """Each step's drafts and sampled tokens. Within a turn, the device does the rejecting."""
        batch, width, rounds = turn.batch, self.plan.config.query_len, []
        last = torch.from_numpy(turn.token_ids[:, None]).to(self._model.device, non_blocking=True)
        for _ in range(turn.steps):
            first = replace(batch, query_lens=np.ones_like(turn.slots))
            drafts = drafter.run_loop(first, token_ids=last[:, 0])["token_ids"][:, :-1]
            token_ids = torch.cat([last, drafts], dim=1)
            sampled = self._greedy(batch, token_ids.view(-1), None).view(-1, width)
            rounds.append(torch.stack([token_ids, sampled]))
            accepted = (sampled[:, :-1] == drafts).cumprod(dim=1).sum(dim=1)
            last, rejected = sampled.gather(1, accepted[:, None]), width - 1 - accepted
            rejected = rejected if batch.rejected is None else rejected + batch.rejected
            batch = replace(
                batch, computed_lens=np.add(batch.computed_lens, width), rejected=rejected
            )
        given, best = torch.stack(rounds, dim=2).cpu().numpy()
        return given[..., 1:], best

    def _follow(self, batch: Batch, token_ids: IntArray | torch.Tensor) -> None:
        """The draft model takes in every token that the model does."""
        if self._drafter:
            self._drafter.runner.run(batch, token_ids=token_ids)

    @_guarded
    def _greedy(
        self, batch: Batch, token_ids: IntArray | torch.Tensor, rows: IntArray | None
    ) -> torch.Tensor:
        """The best token after each of `rows`. With no drafts, those end the first requests."""
        hidden, logits = self._live_runner().run_with_head(batch, token_ids)
        if logits is None:
            logits = self._logits(hidden, rows)
        elif rows is not None:
            logits = logits[: len(rows)]
        # Inside the graph this would save nothing, as its result would have to be copied out.
        return logits.argmax(dim=-1)

    def _logits(self, hidden: torch.Tensor, rows: IntArray | None) -> torch.Tensor:
        if rows is not None:
            hidden = hidden[torch.from_numpy(rows).to(hidden.device, non_blocking=True)]
        return self._model.logits(hidden)

    def _check_against_transformers(self) -> None:
        """Run the sample prompt in chunks, as a last guard against what no probe has shown."""
        model, config, page_size = self._model, self.plan.config, self.plan.page_size
        sample = model.sample[: min(config.max_seq_len, self.num_pages * page_size)]
        table, chunk = [list(range(-(-len(sample) // page_size)))], min(2, config.step_tokens)
        logits = []
        with _restoring(self.runner.cache, pages=len(table[0])):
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


class _DraftEngine(Engine):
    """A draft model, which is adapted, checked and watched as its target is."""

    def __init__(self, model: Any, target: Engine) -> None:
        self._target = target._model, target.plan
        self._drafting = Drafting(target.plan.config.speculative_tokens, target._model.vocab_size)
        super().__init__(
            model, num_pages=target.num_pages, registry=target._registry, driver=target._driver
        )

    def _config_for(self, model: AdaptedModel) -> Config:
        return draft_config(model, *self._target)


def _are_last_tokens(rows: IntArray | None, batch: Batch, tokens: int, requests: int) -> bool:
    if rows is None:
        return tokens == requests
    # Of a step that was prepared ahead, the lengths are not to be had.
    ends = np.cumsum(np.asarray(getattr(batch, "query_lens", ())))
    return len(rows) == requests and np.array_equal(rows + 1, ends)


@contextlib.contextmanager
def _restoring(cache: Cache, pages: int) -> Iterator[None]:
    """Put back what the first pages and the first slot held."""
    paged = (each for kv in cache.kv.values() for each in (kv.keys, kv.values, kv.index_keys))
    used = [each[:pages] for each in paged if each is not None]
    used += [each[:1] for state in cache.state.values() for each in state]
    saved = [each.clone() for each in used]
    try:
        yield
    finally:
        with torch.inference_mode():
            for tensor, values in zip(used, saved, strict=True):
                tensor.copy_(values)


def generate(model: Any, prompts: Prompts, *, max_new_tokens: int, **config: Any) -> Generation:
    """Resolve, capture, continue each prompt greedily, and release everything.

    The model is left as it was. To capture once for many calls, use an `Engine`.

    Args:
        model: As for `Engine`.
        prompts: Lists of token ids.
        max_new_tokens: The most tokens to add to each. The model's end token stops one sooner.
        **config: As for `Engine`. Limits that are not given follow from the prompts.
    """
    with Engine(model, fit=(prompts, max_new_tokens), **config) as engine:
        return engine.generate(prompts, max_new_tokens=max_new_tokens)
