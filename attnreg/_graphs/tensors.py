"""Finding the tensors among an operator's arguments or results."""

from collections.abc import Iterator

import torch

_CONTAINERS = (list, tuple, dict)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """This runs for every operator, where torch's pytrees would take most of the time."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, torch.Tensor):
                yield item
            elif isinstance(item, _CONTAINERS):
                yield from tensors_in(item)
