"""Who could serve one group, and why the others cannot."""

from dataclasses import dataclass, field

from attnreg._errors import ConfigError, PluginError
from attnreg._registry.registry import Registry
from attnreg._resolver.groups import Choice, Offer, Rejection, TimedChoice
from attnreg._resolver.measurements import Measurements, Slowdowns
from attnreg._specs.config import EVERY_GROUP, Config
from attnreg._specs.layers import Spec, StateSpec
from attnreg._specs.report import Refusal


@dataclass
class Candidates:
    """One group's options.

    Attributes:
        named: Whether the user named the backend.
        measured: Whether the choices have their measured times.
        through_mixer: The choices that would run a named recurrence as the model's own mixer.
    """

    named: bool
    measured: bool = False
    choices: list[Choice] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    through_mixer: list[Choice] = field(default_factory=list)


class CandidateSearch:
    """Asks a registry's plugins about the groups of one model.

    Attributes:
        faults: Plugins that failed to load or to report. They may have been the better choice.
    """

    def __init__(
        self, registry: Registry, config: Config, measurements: Measurements | None
    ) -> None:
        self._registry, self._measurements = registry, measurements
        self._config = config
        self._unavailable: dict[str, str | None] = {}
        self._selectors_used: set[tuple[str, str]] = set()
        self._left_unnamed: set[str] = set()
        self.faults = dict.fromkeys(map(str, registry.failures))

    def candidates(self, index: int, spec: Spec) -> Candidates:
        decode = self._named("backend", index, spec)
        prefill = self._named("prefill_backend", index, spec)
        names = [decode] if decode else [plugin.name for plugin in self._registry]
        found = Candidates(named=decode is not None)
        for name in names:
            offered = self._as_taken_by((name, prefill or name), spec)
            choice = self._choice(name, prefill, offered)
            if offered is not spec and self._config.speculative_tokens and not (decode or prefill):
                choice = Refusal("it would run the model's own mixer, which keeps rejected drafts")
            if isinstance(choice, Refusal):
                found.rejected.append(Rejection(name, choice.reasons))
            else:
                found.choices.append(choice)
                found.through_mixer += [choice] * (offered is not spec)
        # Where the user named the backend, there is nothing to choose.
        if self._measurements and not decode and (times := self._measurements.slowdowns(spec)):
            _apply(times, found, may_pair=not prefill)
        return found

    def _as_taken_by(self, names: tuple[str, ...], spec: Spec) -> Spec:
        """A state backend that does not know a recurrence can still run the model's mixer."""
        if isinstance(spec, StateSpec) and spec.recurrence:
            for info in (self._registry[name].info for name in names):
                knows = {*spec.recurrence.features} <= {*info.features}
                if "state" in info.kinds and info.runs_mixers and not knows:
                    return spec.unnamed()
        return spec

    def check_names_were_used(self) -> None:
        """Refuse a backend that was named for a group that the model does not have.

        `"*"` stands for the rest, and the other names may leave it none.
        """
        for option in ("backend", "prefill_backend"):
            for selector, name in getattr(self._config, option):
                is_spare = selector == EVERY_GROUP and option not in self._left_unnamed
                if (option, selector) not in self._selectors_used and not is_spare:
                    groups = "any group" if selector == EVERY_GROUP else f"group {selector!r}"
                    raise ConfigError(
                        f"{option} names {name} for {groups}, which applies to no layer "
                        "of this model"
                    )

    def _named(self, option: str, index: int, spec: Spec) -> str | None:
        names: dict[str, str] = dict(getattr(self._config, option))
        if EVERY_GROUP in names:
            # One name for a hybrid means its attention layers, or else its state layers.
            families = {kind == "state" for kind in self._registry[names[EVERY_GROUP]].info.kinds}
            if (spec.kind == "state") in families:
                self._selectors_used.add((option, EVERY_GROUP))
            else:
                del names[EVERY_GROUP]
        for selector in (str(index), spec.kind, EVERY_GROUP):
            if selector in names:
                self._selectors_used.add((option, selector))
                return self._registry[names[selector]].name
        self._left_unnamed.add(option)
        return None

    def _choice(self, name: str, prefill_name: str | None, spec: Spec) -> Choice | Refusal:
        decode = self._offer(name, spec)
        if isinstance(decode, Refusal):
            return decode
        prefill_name = prefill_name or decode.support.prefill_with or name
        prefill = decode if prefill_name == name else self._offer(prefill_name, spec)
        if isinstance(prefill, Offer) and prefill.support.prefill_with:
            prefill = Refusal("only decodes")
        if isinstance(prefill, Refusal):
            return Refusal(*(f"for prefill, {prefill_name}: {why}" for why in prefill.reasons))
        return Choice(decode, prefill)

    def _offer(self, name: str, spec: Spec) -> Offer | Refusal:
        config = self._config
        try:
            plugin = self._registry[name]
            report = plugin.report(config, spec)
        except PluginError as error:
            self.faults[f"plugin {name} is at fault: {error}"] = None
            return Refusal(str(error))
        if isinstance(report, Refusal):
            return report
        if config.page_size and not report.kernel_page(config.page_size):
            sizes = ", ".join(map(str, sorted(report.page_sizes)))
            return Refusal(f"none of its page sizes ({sizes}) divides {config.page_size}")
        if config.device.detected:
            if name not in self._unavailable:
                self._unavailable[name] = plugin.unavailable(config)
            if reason := self._unavailable[name]:
                return Refusal(reason)
        return Offer(plugin.name, report)


def _apply(times: Slowdowns, found: Candidates, may_pair: bool) -> None:
    """Drop the backends that failed, and offer each of the others with every measured prefill."""
    sound = []
    for choice in found.choices:
        if failed := [each.backend for each in choice.offers if each.backend in times.failures]:
            reason = f"when measured, {failed[0]} failed on {times.failures[failed[0]]}"
            found.rejected.append(Rejection(choice.decode.backend, (reason,)))
        else:
            sound.append(choice)
    prefills = {c.prefill: None for c in sound if may_pair and c.prefill.backend in times.prefill}
    found.measured, found.choices = True, []
    for choice in sound:
        if (decode := times.decode.get(choice.decode.backend)) is None:
            found.choices.append(choice)
            continue
        for prefill in {choice.prefill: None, **prefills}:
            slowdown = times.prefill.get(prefill.backend, max(times.prefill.values(), default=1))
            found.choices.append(TimedChoice(choice.decode, prefill, (decode, slowdown)))
