"""Every way in which attnreg refuses, under one base class."""


class AttnregError(Exception):
    """The base of every error that attnreg raises on purpose."""


class ConfigError(AttnregError, ValueError):
    """An option, a layer spec, a cache or a saved file is not valid."""


class PluginError(AttnregError):
    """A backend is unknown, failed to load, cannot run here, or raised in one of its hooks."""


class PlanError(AttnregError):
    """No plan satisfies the config."""


class StepError(AttnregError, ValueError):
    """A step was refused: a bad batch or input, or a call out of order."""


class CaptureError(AttnregError):
    """A graph could not be captured."""


class HostReadError(CaptureError):
    """Code read a tensor's values on the host where a graph could not repeat the read."""


class VerificationError(AttnregError):
    """A graph's output differs from eager execution."""


class ModelError(AttnregError):
    """A model, or its config, cannot be read or cannot be run correctly."""


class AttnregWarning(UserWarning):
    """A run is slower than was asked for, leaves out a model's setting, or is untested."""


def describe(error: BaseException) -> str:
    """An exception on one line, for quoting as the cause of another."""
    return " ".join(f"{type(error).__name__}: {error}".split())
