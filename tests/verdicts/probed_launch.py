"""Judges one check on the evidence that a launch would have written, with no training."""

import io
from pathlib import Path

import msgspec

from asrun_schema import evidence as rows
from asrun_schema.manifest import VERSION, Field, Launch, Source, Unpaired
from asrun_verify.context.sources import LaunchContext
from asrun_verify.judging import judge
from asrun_verify.record.evidence import LaunchRecord, Process
from asrun_verify.storage.locations import open_tree
from asrun_verify.storage.parsed_files import Files


def _process(rank, ranks, rates, evidence):
    lines = [
        rows.Header(VERSION, rows.Stamp(f"rank{rank}", 1, 0.0, rank, ranks)),
        rows.Columns(["passes", "lr.0"]),
    ]
    lines += [rows.Step(number, 0.1, number, None, [1, rate]) for number, rate in enumerate(rates, 1)]
    for site, seen in enumerate(evidence):
        lines += [rows.Site(site, seen.name, "probe", "optimizer.step"), rows.Observation(site, seen)]
    return Process(io.BytesIO(msgspec.json.Encoder().encode_lines(lines)))


def verdict(check, settings, *evidence, rates=(0.01,), ranks=1, first_step=0):
    """Judge the first of the settings, in a launch that left the working directory as its own."""
    fields = [
        Field(name, value, "captured", Source("train.py"), Unpaired(), name)
        for name, value in settings.items()
    ]
    record = LaunchRecord([_process(rank, ranks, rates, evidence) for rank in range(ranks)], ranks)
    launch = Launch("launch", None, [], ranks, first_step=first_step)
    pair = judge.judge_pair(
        check, fields[0], LaunchContext(fields, Files(open_tree(Path.cwd())), record, launch)
    )
    return "never reached" if pair.never_reached else pair.verdict
