"""Attention and graphs on Ascend NPUs, through torch_npu."""
