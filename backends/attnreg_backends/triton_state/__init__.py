"""The named recurrences in Triton.

A request is short if it brings no more tokens than a decode does, and long otherwise. Short ones
go through an `update` kernel, which reads and writes each state once and is bound by that. Long
ones go through a chunked scan on the tensor cores, which keeps the state in registers from the
first chunk to the last. In a mixed step, `schedule` lists the long requests and their chunks on
the device, once for all layers, so every grid can be fixed.

With speculation, `update` also replays the drafts that were accepted and runs each long request's
last tokens, and `hold` then keeps the newest inputs.
"""
