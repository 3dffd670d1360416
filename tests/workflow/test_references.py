"""The generated pages, and `manifest explain` against the words that reports print."""

import ast
import json
import re
import runpy
from typing import get_args, get_type_hints

import pytest

from asrun.launcher.status import Status
from asrun_verify import verdicts
from asrun_verify.render import reference, rows
from asrun_verify.verdicts import Coverage
from runs import ROOT, manifest

PAGES = runpy.run_path(str(ROOT / "docs/make_references.py"))["PAGES"]


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_up_to_date(file):
    committed = (ROOT / "docs/reference" / file).read_text("utf-8")
    assert committed == PAGES[file]() + "\n", "run docs/make_references.py"


def unknown(words):
    return sorted(word for word in set(words) if manifest("explain", *word.split()).exit_code)


def test_explain_knows_every_label_that_the_text_report_can_print():
    source = ast.parse((ROOT / "verify/asrun_verify/render/text.py").read_text("utf-8"))
    lines = [node.elts for node in ast.walk(source) if isinstance(node, ast.Tuple) and len(node.elts) == 3]
    labels = {first.value.strip() for first, *_ in lines if isinstance(first, ast.Constant)} - {""}
    kinds = [verdicts.Verdict, verdicts.Severity, verdicts.Status, verdicts.Results.__annotations__["mode"]]
    labels |= {
        word for kind in (*kinds, verdicts.NoteReport.__annotations__["state"]) for word in get_args(kind)
    }
    assert {"also confirmed", "not repeated", "superseded"} < labels
    assert unknown([*labels, rows.ACTS, rows.NOT_REACHED, rows.NOT_JUDGED, "need attention"]) == []


def test_explain_knows_the_labels_codes_and_unasked_fields_of_real_reports():
    fixtures, words = ROOT / "fixtures", []
    runs = [fixtures / name for name in ("fault-mask", "format-1-chains/gguf", "format-1-probes/wrong-rate")]
    for command in [*(["verify", run] for run in runs), ["diff", fixtures / "healthy", runs[0]]]:
        text = manifest(*command).stdout
        words += [line[:14].strip() for line in text.splitlines()] + re.findall(r"\[([\w-]+)\]$", text, re.M)
    for run in runs:
        fields = json.loads(manifest("verify", run, "--format=json").stdout)["fields"]
        words += [each["name"] for each in fields if each["asked"] is None and each["verdict"] == "confirmed"]
    assert {"FAIL", "unexplained", "step_rate", "weights"} < set(words)
    assert unknown(filter(None, words)) == []


def test_explain_knows_waived_settings_and_the_prefixes_of_a_report():
    assert "says where the files go" in reference.explain("output_dir")
    assert "loss_finite" in reference.explain("run.loss")
    assert "PEFT adapter" in reference.explain("adapter.rank_dropout")


def test_a_word_that_is_also_a_code_gets_its_advice_and_a_typo_a_hint():
    assert "Next: Tighten" in reference.explain("[inert]")
    assert "did you mean 'waived'" in manifest("explain", "waved").stderr


def test_explain_knows_the_words_of_json_trackers_status_and_chains():
    states = get_args(get_type_hints(Status)["state"])
    for word in [
        *Coverage.__struct_encode_fields__,
        "need_attention",
        "artifact_id",
        "dirty",
        "merge",
        *states,
    ]:
        assert manifest("explain", word).exit_code == 0, word
