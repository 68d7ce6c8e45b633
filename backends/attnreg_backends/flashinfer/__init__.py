"""The backends that run FlashInfer's kernels. Importing this package loads no torch."""
