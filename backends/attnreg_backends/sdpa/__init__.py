"""The `sdpa` backend: the cuDNN and FlashAttention kernels that ship inside torch.

Neither reads pages. So `schedule` cuts a step into calls whose keys fit a workspace, `backend`
gathers those keys and merges the calls' results, and `kernels` makes the calls.
"""
