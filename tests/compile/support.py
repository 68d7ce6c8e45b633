"""Operators to split at, and piece compilers that cost nothing."""

import torch

from tests.support.toy import FULL, Engine


@torch.library.custom_op("attnreg_test::fill", mutates_args=["out"])
def fill(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x.cos())


@torch.library.custom_op("attnreg_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("attnreg_test::pair", mutates_args=[])
def pair(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (x + 1).contiguous(), x.sin().contiguous()


pair.register_fake(lambda x: (x.new_empty(x.shape), x.new_empty(x.shape)))
OPS = torch.ops.attnreg_test
SPLIT_OPS = [OPS.fill, OPS.bump, OPS.pair]


def copying(module, example_inputs):
    """As unkind as a compiler may be: no result shares memory with anything."""

    def run(*args):
        return [r.clone() if isinstance(r, torch.Tensor) else r for r in module.forward(*args)]

    return run


class Counting:
    """Counts the runs of its pieces."""

    def __init__(self, compiler=copying):
        self._compiler, self.runs = compiler, 0

    def __call__(self, module, example_inputs):
        compiled = self._compiler(module, example_inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def compiled_engine(layers=(FULL, FULL), *, compiler=copying, split_ops=(), **options):
    runner = {"compiler": compiler, "split_ops": split_ops}
    return Engine(layers, compile=True, runner=runner, **options)


def dynamo_compiles():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
