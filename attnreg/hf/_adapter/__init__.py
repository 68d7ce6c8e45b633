"""Turning a transformers model into a forward function over packed requests."""
