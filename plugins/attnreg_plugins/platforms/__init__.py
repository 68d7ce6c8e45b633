"""The built-in platforms, which arrive through entry points as any other does."""
