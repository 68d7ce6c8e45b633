"""The built-in plugins. Each reports on its backend without importing torch or a kernel."""
