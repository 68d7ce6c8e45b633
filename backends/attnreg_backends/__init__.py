"""The built-in backends: kernels, and their capture and replay metadata."""
