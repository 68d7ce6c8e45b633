"""The conformance kit: checks that a backend does what its report says.

Importing it and reading saved reports load no torch.
"""

from attnreg.kit._check import Case, cases, check
from attnreg.kit._report import Failure, RanOn, Report, Result, Status

__all__ = ["Case", "Failure", "RanOn", "Report", "Result", "Status", "cases", "check"]
