"""A transformers model as a runner wants it: a body over packed tokens, and a head."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

import attnreg
from attnreg._errors import AttnregWarning, ModelError, describe
from attnreg._resolver.plan import Plan
from attnreg._specs.layers import AttentionSpec, StateSpec
from attnreg.hf._adapter import attention, indexers
from attnreg.hf._adapter.alibi import use_attention_interface
from attnreg.hf._adapter.baseline import run_baseline
from attnreg.hf._adapter.experts import choose_experts
from attnreg.hf._adapter.host_reads import find_host_readers, reads_host
from attnreg.hf._adapter.kernels import avoid_gpu_kernels
from attnreg.hf._adapter.mixers import RecurrentCall, StateMixer
from attnreg.hf._adapter.modules import clone, set_attention, tensors
from attnreg.hf._adapter.positions import LengthLimit, check_first_position, freeze_positions
from attnreg.hf._adapter.probe import TOLERANCE, run_probe
from attnreg.hf._adapter.recurrences import NamedMixer, name_mixer
from attnreg.hf._adapter.scans import UnknownRecurrence
from attnreg.hf._adapter.specs import (
    attention_spec,
    combine,
    declared_specs,
    has_stray_window,
    with_kv_sources,
)
from attnreg.hf._adapter.wrappers import check_wrapper, unwrap
from attnreg.hf._configs import read_config

SAMPLE_TOKENS = 5


class AdaptedModel:
    """Rewires a clone that shares the model's weights, so the model itself is never changed.

    Attributes:
        layers: Its specs.
        mixers: The code of its state layers that run as they are, and not as a named recurrence.
        limit: The longest request that it can run rightly, if there is one.
        declared: What its config says.
        sample: A short prompt.
        sample_logits: What transformers makes of that prompt.

    Raises:
        ModelError: The model cannot be run correctly.
    """

    def __init__(self, model: Any) -> None:
        attnreg.warn_if_untested("transformers", transformers.__version__, "attnreg.hf")
        self.name = type(model).__name__
        self._source = model
        self._names: dict[torch.nn.Module, str] = {}
        with self._refusing("while it was copied"):
            inner = unwrap(model)
            _check_model(inner)
            self.declared = declared = read_config(inner.config, probed=True)
            declared_attention, declared_state = declared_specs(declared.layers)
            self.device, self.dtype = inner.device, inner.dtype
            self.vocab_size: int = inner.get_input_embeddings().weight.shape[0]
            wrapper = clone(model)
            self._model = unwrap(wrapper)
            self._names = {module: name for name, module in self._model.named_modules()}
            self.limit = freeze_positions(self._model, declared.max_seq_len)
            if self.device.type == "cpu":
                avoid_gpu_kernels(self._model)

        with self._refusing("on a sample prompt, under transformers' own eager attention"):
            self._ids = self._spread(SAMPLE_TOKENS)
            self.sample = self._ids.tolist()
            self._baseline = run_baseline(self._model, self._ids)
            self.sample_logits = self._baseline.logits
            check_first_position(self._model, self._baseline, self._ids)
            if wrapper is not self._model:
                check_wrapper(wrapper, self._ids, self.sample_logits)
        with self._refusing("when its state layers were run on their own"):
            self._check_state_layers(declared_state)
            self.mixers: dict[int, StateMixer] = {}
            self._named = self._name_mixers()
        with self._refusing("when it was run with no cache of transformers'"):
            found = self._baseline.mixers.items()
            states = {each.layer: self._named.get(module, each).spec for module, each in found}
            self.layers = combine(len(declared.layers), self._bind(declared_attention), states)

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a request, as the model has them now."""
        tokens = self._source.generation_config.eos_token_id
        return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()

    def split(self, step_tokens: int) -> list[str]:
        """Part the body from the head. Returns the names of the modules that run between graphs."""
        body: Any = self._baseline.body
        # Some models read their token ids, only to warn of padding, and we have none.
        body.warn_if_padding_and_no_attention_mask = lambda *_: None
        with self._refusing("when it was run on packed tokens, with no mask"):
            choose_experts(self._model, step_tokens)
            readers = find_host_readers(body, self._rehearse, SAMPLE_TOKENS, self.device)
            for module in readers:
                if hasattr(module, "inv_freq"):
                    raise ModelError(f"{self._names[module]} follows the batch's longest request")
                module.forward = functools.partial(attnreg.eagerly, module.forward)
            readers += self._mixers_that_read()
        with self._refusing("when its head was given only the hidden states"):
            self._body, body.forward = body.forward, self._hand_back
            self.logits(self._baseline.hidden[0])
        return [self._names[module] for module in readers]

    def follow(self, plan: Plan) -> None:
        """Go back to a module's own code wherever the plan's backend takes a mixer."""
        groups = [g for g in plan.groups if isinstance(g.spec, StateSpec) and not g.spec.recurrence]
        layers, mixers = {layer for g in groups for layer in g.layers}, self._baseline.mixers
        modules = [module for module in self._named if mixers[module].layer in layers]
        with self._refusing("when its state layers were run on their own"):
            self._use_own_code(modules)
        for module in modules:
            module.forward = RecurrentCall(mixers[module].layer)
            del self._named[module]
        if self.mixers and plan.config.speculative_tokens:
            raise ModelError(
                f"cannot speculate on {self.name}: its state layers run through their own code, "
                "which cannot take back a rejected draft; set speculative_tokens to 0"
            )

    def forward(self, *, positions: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        """The hidden states of packed tokens. Call `split` first."""
        hidden: torch.Tensor = self._body(**_arguments(token_ids, positions)).last_hidden_state
        return hidden[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Run the model around a body that hands `hidden` back: some cap or scale their logits."""
        logits: torch.Tensor = self._model(inputs_embeds=hidden[None], return_dict=True).logits
        return logits[0]

    def can_capture_head(self) -> bool:
        """Whether a replay would do all that `logits` does: it calls no hook and reads nothing."""
        in_body = set(self._baseline.body.modules()) - {self._baseline.body}
        head = set(self._model.modules()) - in_body
        if any(module._forward_hooks or module._forward_pre_hooks for module in head):
            return False
        with torch.no_grad():
            hidden = self._baseline.hidden[0]
            return not reads_host(functools.partial(self.logits, hidden), self.device)

    def _hand_back(self, *args: Any, inputs_embeds: torch.Tensor, **kwargs: Any) -> Any:
        return self._baseline.output_type(last_hidden_state=inputs_embeds)

    def _check_state_layers(self, declared: set[int]) -> None:
        if (found := {mixer.layer for mixer in self._baseline.mixers.values()}) != declared:
            raise ModelError(
                f"its config declares a state in layers {sorted(declared)}, and it keeps one in "
                f"transformers' cache for layers {sorted(found)}"
            )

    def _mixer_input(self) -> torch.Tensor:
        """A sample. Some models keep their residual stream, and so their output, in float32."""
        return self._baseline.hidden.to(self.dtype)

    def _name_mixers(self) -> dict[torch.nn.Module, NamedMixer]:
        named, causes, hidden = {}, {}, self._mixer_input()
        for module, mixer in self._baseline.mixers.items():
            try:
                named[module] = name_mixer(module, mixer.layer, mixer.spec, hidden)
            except UnknownRecurrence as cause:
                causes[module] = (
                    f"{type(module).__name__} is no recurrence that attnreg knows: {cause}"
                )
        self._use_own_code(list(causes))
        for message in dict.fromkeys(causes.values()):
            slow = "It runs through its own code, request by request, and will be slow"
            warnings.warn(f"{message}. {slow}", AttnregWarning, stacklevel=4)
        return named

    def _use_own_code(self, modules: list[torch.nn.Module]) -> None:
        mixers, hidden = {m: self._baseline.mixers[m] for m in modules}, self._mixer_input()
        self.mixers |= {mixer.layer: mixer for mixer in mixers.values()}
        for kind, module in {type(module): module for module in mixers}.items():
            if mixers[module].resumes(hidden):
                continue
            if not mixers[module].resumes(hidden[:, :1]):
                raise ModelError(f"{self._names[module]} does not read the state that it keeps")
            for each in mixers:
                mixers[each].stepwise |= type(each) is kind
            message = f"{kind.__name__} resumes only for one token, so prompts will be slow"
            warnings.warn(message, AttnregWarning, stacklevel=4)

    def _bind(self, declared: dict[int, AttentionSpec]) -> dict[int, AttentionSpec]:
        """Send attention and state to attnreg. Returns the attention layers' specs."""
        body = self._baseline.body
        projections = self._find_projections() if any(s.indexer for s in declared.values()) else {}
        use_attention_interface(self._model, body)
        probe = run_probe(self._model, body, self._baseline.mixers, self._ids)
        callers = {call.module for call in probe.calls}
        if len(callers) < len(probe.calls):
            raise ModelError("it runs an attention module several times for each token")
        if len(callers) != len(declared):
            raise ModelError(
                f"it has {len(declared)} attention layers, and {len(callers)} modules make "
                f"{len(probe.calls)} calls to transformers' attention interface"
            )
        specs = {}
        set_attention(self._model, attention.IMPLEMENTATION)
        for layer, call in zip(declared, probe.calls, strict=True):
            name, spec = self._names[call.module], declared[layer]
            if spec.window and has_stray_window(name, call, self._model.config):
                reason = "past that its cache heeds sliding_window, and its masks do not"
                self.limit = min(filter(None, (self.limit, LengthLimit(spec.window, reason))))
                spec = replace(spec, window=None)
            specs[layer] = attention_spec(name, call, spec)
            attention.bind(call.module, layer, specs[layer])
            if specs[layer].indexer:
                indexers.bind(call.module, layer, projections)
        probe.check_tokens_stay_apart(self._names)
        for module, mixer in self._baseline.mixers.items():
            module.forward = self._named.get(module) or RecurrentCall(mixer.layer)
        return with_kv_sources(specs, probe.calls)

    def _find_projections(self) -> dict[Any, indexers.Projection]:
        body = self._baseline.body
        layers = [each for each in body.modules() if getattr(each, "indexer", None) is not None]
        return indexers.find_projections(body, layers, self._spread(indexers.TRIAL_TOKENS))

    def _spread(self, count: int) -> torch.Tensor:
        """Token ids from all over the vocabulary."""
        return (torch.arange(1, count + 1) * self.vocab_size // (count + 2)).to(self.device)

    def _rehearse(self) -> None:
        with attnreg.without_cache():
            self._baseline.body.forward(**_arguments(self._ids, torch.zeros_like(self._ids)))

    def _mixers_that_read(self) -> list[torch.nn.Module]:
        """Mixers run between piecewise graphs anyway, so a read costs only the decode graphs."""
        hidden, device = self._baseline.hidden[:, :1], self.device
        return [
            module
            for module, mixer in self._baseline.mixers.items()
            if module not in self._named
            and reads_host(functools.partial(mixer, hidden, mixer.new_state(device)), device)
        ]

    @contextlib.contextmanager
    def _refusing(self, when: str) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except (torch.OutOfMemoryError, AttnregWarning):
            raise
        except ModelError as error:
            raise ModelError(f"cannot run {self.name}: {error}") from error
        except Exception as error:
            cause = f"{self._raiser(error)} failed {when} ({describe(error)})"
            raise ModelError(f"cannot run {self.name}: {cause}") from error

    def _raiser(self, error: Exception) -> str:
        """The innermost module that was running."""
        names = {id(module): name for module, name in self._names.items()}
        frames = traceback.walk_tb(error.__traceback__)
        running = [names.get(id(frame.f_locals.get("self"))) for frame, _ in frames]
        return next(filter(None, reversed(running)), "it")


def _arguments(token_ids: torch.Tensor, positions: torch.Tensor) -> dict[str, Any]:
    return {
        "input_ids": token_ids[None],
        "position_ids": positions[None].long(),
        "use_cache": False,
        "return_dict": True,
    }


def _check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ModelError("it is not a transformers model with a language-modelling head")
    if model.config.is_encoder_decoder:
        raise ModelError("it is an encoder-decoder model")
    devices = {str(tensor.device) for tensor in tensors(model)}
    if len(devices) > 1 or "meta" in devices:
        raise ModelError(f"its weights must be on one real device, not on {sorted(devices)}")
    if model.dtype not in TOLERANCE:
        raise ModelError(f"its dtype is {model.dtype}, not float32, float16 or bfloat16")
