"""The attention kernel for Hopper's prefills and mixed steps, in Gluon.

One program stays on each multiprocessor and draws work items from a counter. Its warps have roles:
the `producer`'s four copy queries, keys and values into `rings` of shared memory, running ahead
into the next item, while two `consumer`s of four warps each multiply half of the tile's rows.
"""
