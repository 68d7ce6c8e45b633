"""Paged attention in Triton.

A step is cut into work items, each a tile of one request's query rows over a range of its keys.
`schedule` lists them on the device, once for all layers, from the lengths that the step really
has. `attend` runs them on a fixed grid, and `merge` joins the parts of tiles that were split.
"""
