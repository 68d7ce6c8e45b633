"""The support matrix: what plugins declare, beside what saved reports show. It loads no torch."""
