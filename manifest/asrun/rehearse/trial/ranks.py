"""Lets a test see what the other ranks saw."""

from typing import Any, TypeVar

import torch

Value = TypeVar("Value")


def count() -> int:
    distributed = torch.distributed
    return (
        int(distributed.get_world_size())
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


def of_all(value: Value) -> list[Value]:
    """Return each rank's value. All ranks must call it at the same point."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    torch.distributed.all_gather_object(values, value)
    return values
