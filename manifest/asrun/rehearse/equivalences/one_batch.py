"""Tests that several ranks or micro-batches give the gradient of one large batch.

It applies where flags or config keys set the batch size and the accumulation. It gives all the rows of a step
to one process as one batch.
"""

import re

from asrun.ablate.messages import Order
from asrun.rehearse.equivalences.variants import Unchanged, Variant
from asrun.rehearse.results import DoesNotApply
from asrun_verify.values.numbers import count

ID = "same_as_one_batch"
_RANKS = re.compile(r"--(nproc[-_]per[-_]node|num[-_]processes|num_gpus)")


def plan(unchanged: Unchanged) -> Variant:
    ranks, passes = unchanged.first.ranks, unchanged.first.passes
    size, accumulation = map(unchanged.key, ("per_device_train_batch_size", "gradient_accumulation_steps"))
    if accumulation is None or count(accumulation.value) != passes or unchanged.design.weights_are_known:
        passes = 1
    if ranks * passes == 1:
        is_known = unchanged.design.weights_are_known
        raise DoesNotApply(
            "same_weights has already compared the micro-batches"
            if is_known
            else "no key splits a step into parts"
        )
    if unchanged.design.rows_mix_in_training:
        raise DoesNotApply("the rows of a batch mix in training mode, as under batch norm")
    if unchanged.design.data_is_random and unchanged.first.drawn and ranks > 1:
        raise DoesNotApply("the examples are augmented at random, and each rank draws for its own")
    if size is None or not (rows := count(size.value)):
        raise DoesNotApply("no flag or config key sets the batch size")
    values = [(size, rows * ranks * passes), *[(accumulation, 1)] * (passes > 1)]
    if (devices := unchanged.key("devices")) and count(devices.value) == ranks > 1:
        values.append((devices, 1))
    order = unchanged.varied("first step", [(key, value) for key, value in values if key])
    order.drawn = unchanged.first.drawn
    if ranks > 1 and values[-1][0] is not devices:
        _on_one_rank(order, ranks)
    parts = [f"{ranks} ranks"] * (ranks > 1) + [f"{passes} micro-batches"] * (passes > 1)
    change = f"one batch of {rows * ranks * passes} instead of {' of '.join(parts)} of {rows}"
    return Variant(order, change, keeps_batches=False)


def _on_one_rank(order: Order, ranks: int) -> None:
    words = order.command = list(order.command)
    for at, word in enumerate(words):
        flag, equals, _ = word.partition("=")
        if _RANKS.fullmatch(flag):
            words[at : at + 1 + (not equals)] = [f"{flag}=1"]
            return
    raise DoesNotApply(f"the command line does not say that there are {ranks} ranks")
