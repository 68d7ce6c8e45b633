"""Tracing a model once, splitting it at attention, and compiling the pieces."""
