"""What the reference backend costs. Its results are held against the kit's oracle elsewhere."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnreg
from attnreg import AttentionSpec, Batch
from tests.support.toy import dense_attention, plan_for


class LargestFloats(TorchDispatchMode):
    """The most bytes in a tensor of floats that an operator has made."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not any(each.alias_info for each in function._schema.returns):
            floats = (
                t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point()
            )
            self.nbytes = max([self.nbytes, *(tensor.nbytes for tensor in floats)])
        return result


def measure(spec, x, computed):
    """One request's result, and its largest tensor's size."""
    length = computed + len(x)
    limits = {"max_seqs": 1, "max_tokens": len(x), "max_seq_len": length, "page_size": 16}
    plan = plan_for([spec], backend="reference", mode="NONE", **limits)
    runner = attnreg.Runner(
        plan,
        lambda positions, x: attnreg.attention(x, x, x, layer=0),
        attnreg.Cache.allocate(plan, length // 16),
        inputs={"x": attnreg.TokenInput(x.dtype, x.shape[1:])},
    )
    with runner, LargestFloats() as largest:
        out = runner.run(Batch([len(x)], [computed], [list(range(length // 16))]), x=x)
    return out, largest.nbytes


def test_a_windows_cost_does_not_grow_with_the_context():
    spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=16, window=64)
    short, long = (measure(spec, torch.ones(1, 1, 16), computed)[1] for computed in (255, 16383))
    assert short == long >= 64 * 16 * 4


def test_a_prefill_makes_no_square_of_scores():
    spec, tokens = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=16), 6144
    x = torch.randn(tokens, 1, 16, generator=torch.Generator().manual_seed(0))
    out, largest = measure(spec, x, 0)
    assert x.nbytes < largest < 4 * tokens**2 / 4
    for row in (0, 2000, tokens - 1):
        seen = x[: row + 1].double()
        expected = dense_attention(spec, seen[-1:], seen, seen)
        torch.testing.assert_close(out[row, None].double(), expected, atol=1e-4, rtol=1e-4)
