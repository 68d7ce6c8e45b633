"""Paged attention in Triton.

A step is cut into work items, each a tile of one request's query rows over a range of its keys.
The device lists them once for all layers, from the lengths that the step really has: `balance`
for a decode, with the shared prefixes that `prefixes` finds, and `schedule` for any other step.
`attend` runs them on a fixed grid, or `hopper` for that GPU's prefills, and `merge` joins the parts
of tiles that were split. `latent` adds expanded prompts, and `indexer` and `sparse` a top-k.
"""
