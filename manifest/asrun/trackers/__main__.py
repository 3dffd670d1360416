"""Sends one verdict, in the interpreter that the training used. The run and the verdict come on stdin."""

import os
import sys

import msgspec

from asrun.trackers import TRACKERS
from asrun.trackers.runs import TrackedRun, Verdict

run, verdict = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[TrackedRun, Verdict])
with open(os.dup(1), "w", encoding="utf-8") as answer:
    os.dup2(2, 1)  # What the client prints is no part of the answer.
    try:
        answer.write(TRACKERS[run.tracker].send(run.address, verdict))
    except Exception as error:
        answer.write(f"{type(error).__name__}: {error}")
        sys.exit(1)
