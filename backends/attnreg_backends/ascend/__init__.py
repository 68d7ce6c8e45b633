"""Attention and graphs on Ascend NPUs, through torch_npu."""

# FIA's documentation gives its packed form only these. CANN's source takes more.
DOCUMENTED_HEAD_DIMS = (128, 192)
MASK_SIZE = 2048
"""The side of the square int8 mask that FIA wants for any causal call."""
