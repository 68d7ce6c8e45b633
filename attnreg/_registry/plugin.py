"""One loaded plugin, behind a boundary that turns its faults into reasons."""

from dataclasses import replace
from typing import Any

import pluggy

from attnreg._errors import AttnregError, PluginError, describe
from attnreg._registry import hooks
from attnreg._specs.config import Config
from attnreg._specs.layers import Spec, StateSpec
from attnreg._specs.report import CONTRACTS, BackendInfo, Need, Refusal, Support
from attnreg._specs.validate import suggest

# Each takes a key's place in the cache for its position, which in a tree it is not.
_NEED_A_CHAIN = {"alibi", "indexer", "spans"}


class Plugin:
    """A backend's hooks, checked against the contract.

    Attributes:
        info: What the backend says of itself.
        origin: Where it was loaded from.
    """

    def __init__(self, source: object, origin: str) -> None:
        self.origin = origin
        self._hooks = _checked_hooks(source)
        info = self._call("attnreg_backend")
        if not isinstance(info, BackendInfo):
            raise PluginError(f"attnreg_backend returned {info!r}, not a BackendInfo")
        if info.contract not in CONTRACTS:
            raise PluginError(
                f"it was written for plugin contract {info.contract}; "
                f"this attnreg speaks contracts {' and '.join(map(str, CONTRACTS))}"
            )
        self.info = info

    @property
    def name(self) -> str:
        """The backend's name."""
        return self.info.name

    def report(self, config: Config, spec: Spec) -> Support | Refusal:
        """How the backend would serve a group, or every reason why it cannot.

        Raises:
            PluginError: The hook is at fault.
        """
        info, platform = self.info, config.device.platform
        reasons = []
        if not info.runs_on(config.device):
            reasons.append(f"runs on {' or '.join(info.platforms)}, not on {platform}")
        if spec.kind not in info.kinds:
            reasons.append(f"does not serve {spec.kind} layers")
        elif isinstance(spec, StateSpec) and not (spec.recurrence or info.runs_mixers):
            reasons.append("runs only named recurrences, not a model's own mixer")
        in_bounds = not reasons
        if config.tree_drafts and spec.kind == "state":
            reasons.append("a state takes its tokens in one order, so it cannot run tree_drafts")
        elif config.tree_drafts and "tree_drafts" not in info.features:
            reasons.append("does not support tree_drafts")
        elif config.tree_drafts and (clash := sorted(_NEED_A_CHAIN & {*spec.features})):
            reasons.append(f"tree_drafts cannot be combined with {clash[0]}")
        options = {"fp8_kv": config.fp8_kv, "lse": config.lse} if spec.kind != "state" else {}
        asked = [name for name, is_on in options.items() if is_on]
        is_foreign = spec.kind == "state" and "state" not in info.kinds
        features = spec.needs if is_foreign else (*spec.features, *asked)
        reasons += [f"does not support {name}" for name in features if name not in info.features]
        if in_bounds:
            report = self._call("attnreg_report", config=config, spec=spec)
            if not isinstance(report, Support | Refusal):
                raise PluginError(f"attnreg_report returned {report!r}, not a Support or Refusal")
            if isinstance(report, Refusal):
                reasons += report.reasons
            elif not reasons:
                return _from_contract_1(report) if info.contract == 1 else report
        return Refusal(*reasons)

    def unavailable(self, config: Config) -> str | None:
        """Why the backend cannot run on this machine, if it cannot."""
        try:
            reason = self._call("attnreg_unavailable", config=config)
        except PluginError as error:
            return str(error)
        return str(reason) if reason else None

    def build(self, context: object) -> Any:
        """The backend for one KV group."""
        return self._call("attnreg_build", context=context)

    def driver(self, platform: str) -> Any:
        """The plugin's graph driver for a platform, if it has one."""
        return self._call("attnreg_driver", platform=platform)

    def _call(self, hook: str, **arguments: object) -> Any:
        try:
            return getattr(self._hooks, hook)(**arguments)
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, AttnregError) else describe(error)
            raise PluginError(f"{hook} raised {cause}") from error


def _from_contract_1(report: Support) -> Support:
    """Contract 1 had no way to ask: its steps came with everything."""
    return replace(report, needs=tuple(Need))


def _checked_hooks(source: object) -> pluggy.HookRelay:
    # A manager to each plugin: a half-registered one then leaves nothing behind in the others'.
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    known = list(vars(manager.hook))
    manager.register(source, name="plugin")
    implemented = [caller.name for caller in manager.get_hookcallers(source) or ()]
    for name in implemented:
        if name not in known:
            raise PluginError(f"unknown hook {name!r}; {suggest(name, known)}")
    for name in dir(source):
        unmarked = name.startswith("attnreg_") and name not in implemented
        if unmarked and callable(getattr(source, name)):
            raise PluginError(f"{name} is not marked with @attnreg.hookimpl")
    if missing := [name for name in hooks.REQUIRED if name not in implemented]:
        raise PluginError(f"it lacks the hooks {', '.join(missing)}")
    return manager.hook
