"""What the shell around a command must not be able to spoil."""

import os
import subprocess
from pathlib import Path

import pytest

import asrun
from asrun import checks
from runs import MANIFEST, errors, start, verdicts


@pytest.fixture
def counted(run):
    run.configure("rows", 2, checks.count())
    asrun.observe("rows", 2)
    return run


def test_a_file_that_another_process_still_writes_is_a_log(counted):
    tee = subprocess.Popen(["tee", "out/console"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    tee.stdin.write(b"before\n")
    tee.stdout.readline()
    Path("out/notes.txt").write_text("closed")
    with open("out/notes.txt"), open("out/model.pt", "wb"):
        counted.save()
    tee.communicate(b"after\n")
    for name in ("notes.txt", "model.pt"):
        Path("out", name).write_text("closed, and then changed")
    changed = [path for code, path in errors(asrun.verify("out")) if code == "file-changed"]
    assert changed == ["model.pt", "notes.txt"]


def test_a_file_with_the_launchers_output_is_a_log(counted):
    Path("out/console").write_text("12:00 asrun: launch 20260101T000000Z-abcdef begins\n")
    counted.save()
    with open("out/console", "a") as log:
        log.write("PASS\n")
    assert asrun.verify("out").ok


@pytest.mark.parametrize(
    ("words", "status"),
    [("verify out", 0), ("verify out --expect 0 --format json", 1), ("verify absent", 2), ("run true", 0)],
)
def test_output_that_nobody_reads_leaves_the_status_alone(counted, here, words, status):
    counted.save()
    reader, writer = os.pipe()
    os.close(reader)
    piped = start(here, *MANIFEST, *words.split(), stdout=writer, stderr=writer)
    closed = start(here, "sh", "-c", 'exec "$@" >&- 2>&-', "sh", *MANIFEST, *words.split())
    os.close(writer)
    closed.communicate(timeout=120)
    assert (piped.wait(120), closed.returncode) == (status, status)


@pytest.mark.parametrize("corpus", ["{}/rows.jsonl", "{}"])
def test_line_ends_do_not_make_another_corpus(run, corpus):
    rows = b'{"q": 123}\n' * 200_000
    for name, data in {"lf": rows, "crlf": rows.replace(b"\n", b"\r\n"), "other": rows + b"{}\r\n"}.items():
        Path(name).mkdir()
        Path(name, "rows.jsonl").write_bytes(data)
    method = {"instrument": bool, "good": [1], "bad": [0]}
    before = run.measure("lf", corpus=corpus.format("lf"), outputs=[1, 0, 0], **method)
    for name in ("crlf", "other"):
        run.measure(name, corpus=corpus.format(name), outputs=[1, 1, 0], baseline=before, **method)
    found = verdicts(run.save())
    assert (found["crlf"], found["other"]) == ("confirmed", "contradicted")
