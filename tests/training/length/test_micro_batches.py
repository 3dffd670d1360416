"""Two backward passes for each batch are accumulation only if each has a part of the batch."""

import pytest

torch = pytest.importorskip("torch")

import small_loop
from twins import twin


@twin({"grad_accum": "accumulation"}, {"grad_accum": 2})
def test_a_batch_that_is_cut_in_two(broken):
    net, optimizer = small_loop.parts()
    for inputs, labels in small_loop.batches():
        for part in [slice(None)] * 2 if broken else [slice(4), slice(4, None)]:
            (torch.nn.functional.cross_entropy(net(inputs[part]), labels[part]) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    small_loop.save(net)
