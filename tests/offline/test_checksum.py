"""The checksum of a tensor's bytes follows from those of its parts, and sees where each bit lies."""

import random
from itertools import pairwise

import numpy as np
import pytest

from asrun_verify.storage.checksum import PERIODS, Checksum, checksum_of, shifted


@pytest.mark.parametrize("size", [1, 9, 5000, 16385, 70_001, 1_000_000])
def test_parts_cut_anywhere_add_up_to_the_whole(size):
    chance = random.Random(size)
    data = chance.randbytes(size)
    edges = [0, *sorted(chance.randrange(size) for _ in range(4)), size]
    together, apart = Checksum(), 0
    for start, stop in chance.sample(list(pairwise(edges)), 5):
        together.add(data[start:stop], start)
        apart ^= shifted(checksum_of(data[start:stop]), start)
    assert together.value == apart == checksum_of(data) != 0


def test_flipped_signs_and_swapped_rows_change_it():
    matrix = np.random.default_rng(0).normal(size=(4500, 64)).astype("<f2")
    variants = [matrix, -matrix, matrix[::-1], matrix[:, ::-1], matrix.T, np.abs(matrix)]
    for distance in (1, 2, 64, 4096, *PERIODS):
        swapped, flipped = matrix.copy(), matrix.copy()
        swapped[[3, 3 + distance]] = matrix[[3 + distance, 3]]
        flipped[[3, 3 + distance], 7] *= -1
        variants += [swapped, flipped]
    assert len({checksum_of(each.tobytes()) for each in variants}) == len(variants)
