"""Work in a fork gives its result, and can neither change, crash nor hang its parent."""

import os
import signal
import threading

import pytest

from asrun.probes import forked


def test_the_result_comes_back_and_nothing_else(capfd):
    state, environment = [], dict(os.environ)

    def work():
        state.append(1)
        print("noise")
        return bytes(200_000)

    assert forked.in_a_fork(work) == bytes(200_000)
    assert (state, dict(os.environ), capfd.readouterr().out) == ([], environment, "")


@pytest.mark.parametrize(
    "work", [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: threading.Event().wait()]
)
def test_work_that_raises_dies_or_hangs_gives_nothing(monkeypatch, work):
    monkeypatch.setattr(forked, "PATIENCE", 0.5)
    assert forked.in_a_fork(work) is None
