"""Memory fit. The incident, scaled down: weights that fit, and a run that does not."""

import subprocess
import sys

import pytest

from asrun import checks
from asrun_verify.topics.preflight.memory import MemoryFit, MemoryUse, byte_count
from small_runs import field_of, model, said, start

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

MIB = 1 << 20
PILOT = """
import sys, asrun
run = asrun.start(sys.argv[1])
run.configure("batch_size", 8, asrun.waive("fixed"))
for _ in range(int(sys.argv[2])):
    with run.step():
        activations = b"x" * (200 << 20)
        del activations
run.save()
"""


@pytest.fixture(scope="module")
def pilots(tmp_path_factory):
    home = tmp_path_factory.mktemp("pilots")
    for name, steps in {"pilot": "2", "no-steps": "0"}.items():
        subprocess.run([sys.executable, "-c", PILOT, model(home / name), steps], cwd=home, check=True)
    return home


def judged(limit, check, batch_size=8):
    run = start()
    run.configure("batch_size", batch_size, checks.waive("fixed"))
    run.configure("memory", limit, check)
    report = run.save()
    return field_of(report, "memory").verdict, said(report)


def test_weights_that_fit_do_not_make_a_run_fit(pilots):
    check = checks.fits(pilots / "pilot", weights=pilots / "pilot", of="host")
    verdict, message = judged("190 MiB", check)
    assert verdict == "contradicted"
    assert "pilot peaked at" in message
    assert judged("1 GiB", check) == ("confirmed", "")


def test_sizes_are_told_in_the_units_that_they_are_asked_in():
    outcome = MemoryFit(None, headroom=0.25).judge("80 GiB", MemoryUse("pilot", 80 << 30, 768 * MIB))
    told = (
        "pilot peaked at 80 GiB with 768 MiB of weights, which with 25% of headroom needs 100 GiB of 80 GiB"
    )
    assert (outcome.agrees, outcome.observed) == (False, told)


def test_the_weights_size_is_only_a_guard():
    check = checks.fits(weights=model("base"))
    assert judged("1 KiB", check)[0] == "contradicted"
    verdict, message = judged("80 GiB", check)
    assert verdict == "unobserved"
    assert "only a guard" in message


def test_a_peak_speaks_only_for_a_run_that_asks_no_more(pilots):
    check = checks.fits(pilots / "pilot", of="host")
    assert judged("1 GiB", check, batch_size=4)[0] == "confirmed"
    verdict, message = judged("1 GiB", check, batch_size=16)
    assert verdict == "unobserved"
    assert "was 8 and is now 16" in message


@pytest.mark.parametrize(
    ("name", "of", "why"),
    [
        ("no-steps", "host", "only a lower bound"),
        ("pilot", "device", "no recorded peak of device memory"),
        ("absent", "host", "no such directory"),
    ],
)
def test_a_baseline_that_shows_no_peak_confirms_nothing(pilots, name, of, why):
    verdict, message = judged("1 GiB", checks.fits(pilots / name, of=of))
    assert verdict == "unobserved"
    assert why in message


def test_sizes():
    assert [byte_count(size) for size in ("1.5 GiB", "24GB", MIB)] == [1536 * MIB, 24 * 10**9, MIB]
    with pytest.raises(ValueError, match="not a size"):
        byte_count("80 G")


def test_a_smaller_batch_is_no_advice_for_weights_that_do_not_fit():
    check = MemoryFit(None)
    assert "batch size" not in check.advice(MemoryUse(weights=2048))
    assert "batch size" in check.advice(MemoryUse("pilot", 4096, 2048))
