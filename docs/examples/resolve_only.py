"""Take the backends, the graph mode and the capture sizes, and do the rest yourself.

Planning for a named device needs neither that device nor torch.
"""

import attnreg

full = attnreg.AttentionSpec(num_heads=64, num_kv_heads=8, head_dim=64, sinks=True)
sliding = attnreg.AttentionSpec(num_heads=64, num_kv_heads=8, head_dim=64, sinks=True, window=128)

config = attnreg.Config(device="h100", speculative_tokens=2, max_seqs=24, tp=2, strict=True)
plan = attnreg.resolve([sliding, full] * 12, config)
print(plan)

backend_of_layer = {layer: group.backend for group in plan.groups for layer in group.layers}
room = 8 * 2**30 - plan.workspace_bytes - plan.metadata_bytes
num_pages = room // plan.bytes_per_page - plan.scratch_pages
print(f"\nLayer 0 runs on {backend_of_layer[0]}; 8 GiB hold {num_pages * plan.page_size:,} tokens.")

assert plan.mode == attnreg.GraphMode.FULL_AND_PIECEWISE
assert all(size % config.query_len == 0 for size in plan.decode_sizes)
assert max(plan.decode_sizes) == config.max_seqs * config.query_len
assert attnreg.Plan.from_json(plan.to_json()) == plan
