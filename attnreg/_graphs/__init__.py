"""Dispatch, capture and replay, and the drivers that reach each device's graphs."""
