"""Timing every backend that can run here on a model's own layers."""

from attnreg._resolver.measurements import Timing, Untimed
from attnreg.bench._race import measure

__all__ = ["Timing", "Untimed", "measure"]
