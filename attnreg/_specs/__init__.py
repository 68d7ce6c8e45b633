"""Frozen plain data that describes models, devices and backends. Nothing here loads torch."""
