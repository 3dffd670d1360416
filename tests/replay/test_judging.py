import json
import math
import shutil

import msgspec
import pytest
from made_up import BOS, END, FULL_STOP, PROMPT, answered, encoded, results

import asrun
from asrun.replay.replaying import write_replay
from asrun_schema.probe_evidence.replay import SeenPrompt, SeenStops
from runs import ROOT, errors, manifest, warnings


@pytest.mark.parametrize(
    ("subject", "verdict", "said"),
    [
        ({}, "confirmed", "100% ± 0% of the fine-tune's effect"),
        ({"noise": 0.5, "bits": 4}, "confirmed", "of the fine-tune's effect"),
        ({"scale": 0}, "contradicted", "the base model, as when the adapter is not loaded"),
        ({"scale": 0, "noise": 0.5, "bits": 4}, "contradicted", "the base model"),
        (
            {"scale": 0.5},
            "contradicted",
            "50% ± 0% of the fine-tune's effect, as with an adapter at the wrong",
        ),
        (
            {"scale": 2},
            "contradicted",
            "or one that is applied twice",
        ),
        ({"noise": 0.7}, "contradicted", "as with another model or config"),
        ({"noise": math.nan}, "contradicted", "NaN"),
        ({"noise": 0.5, "bits": 4, "shift": 0.05}, "unobserved", "more than the training did"),
        ({"scale": 0, "noise": 0.5, "bits": 4, "shift": 0.05}, "unobserved", "more than the training did"),
        ({"noise": 1.3, "bits": 2, "shift": 2}, "unobserved", "a very coarse quantisation"),
        ({"shift": 0}, "unobserved", "the training did not move the model"),
    ],
)
def test_outputs_follow_the_fine_tune(subject, verdict, said):
    found, observed = results(answered(**subject))["outputs"]
    assert (found, said in observed) == (verdict, True), observed


@pytest.mark.parametrize(("every", "verdict"), [(5, "contradicted"), (32, "confirmed")])
def test_a_fault_in_a_fifth_of_the_outputs_is_not_taken_for_outliers(every, verdict):
    replay = answered()
    for row in replay.values[::every]:
        row[:] = [value + (-1) ** at for at, value in enumerate(row)]
    assert results(replay)["outputs"][0] == verdict


def test_outputs_are_not_confirmed_without_a_base_or_against_themselves():
    no_base, own = answered(), answered()
    for prediction in no_base.outputs.predictions:
        prediction.base = []
    own.outputs_from = "the subject"
    assert [results(each)["outputs"][0] for each in (no_base, own)] == ["unobserved", "self-comparing"]


def with_ids(ids):
    return SeenPrompt(len(ids), ids, encoded(ids).pieces)


@pytest.mark.parametrize(
    ("seen", "verdict", "said"),
    [
        (with_ids(PROMPT), "confirmed", "the training's ids"),
        (
            with_ids([BOS, *PROMPT]),
            "contradicted",
            'from token 2, "<s>user: Hi</s>" where the training has "user',
        ),
        (with_ids(PROMPT[:-1]), "contradicted", "from token 7"),
        (with_ids([*PROMPT, 4]), "contradicted", 'from token 8, " Hi"'),
        (with_ids([]), "contradicted", "it has no chat template"),
        (SeenPrompt(7, text="<s>user: Hi</s> bot:"), "confirmed", "text and number of tokens"),
        (SeenPrompt(7, text="user: Hi</s> bot:"), "confirmed", "text and number of tokens"),
        (SeenPrompt(6, text="user: Hi</s> bot:"), "contradicted", "a BOS token too many or too few"),
        (SeenPrompt(7, text="user: Hi</s> boy:"), "contradicted", 'from token 6, " boy:"'),
        (SeenPrompt(7), "unobserved", "does not show which"),
        (SeenPrompt(8), "contradicted", "8 tokens, against 7 in training"),
    ],
)
def test_the_first_token_that_differs_is_shown(seen, verdict, said):
    found, observed = results(msgspec.structs.replace(answered(), prompts=[seen]))["prompt_tokens"]
    assert (found, said in observed) == (verdict, True), observed


@pytest.mark.parametrize(
    ("ids", "verdict"),
    [([0, 2, 3, 9, 10, 1, 5, 3], "confirmed"), ([0, 2, 3, 9, 10, 1, 5, 4], "contradicted")],
)
def test_only_the_date_in_a_prompt_may_differ(ids, verdict):
    replay = answered()
    replay.inputs.inputs[0].dated, replay.prompts = (3, 4), [with_ids(ids)]
    assert results(replay)["prompt_tokens"][0] == verdict


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (SeenStops(True, encoded([END, BOS]), ["</s>", "user:"], True), "confirmed"),
        (SeenStops(False, encoded([BOS]), [], True), "contradicted"),
        (SeenStops(True, encoded([END, FULL_STOP]), [], True), "contradicted"),
        (SeenStops(True, encoded([END]), ["."], True), "contradicted"),
        (SeenStops(None, encoded([END]), [], True), "unobserved"),
        (SeenStops(True, encoded([])), "unobserved"),
    ],
)
def test_an_answer_ends_where_it_did_in_training(seen, verdict):
    assert results(msgspec.structs.replace(answered(), stops=seen))["stop_token"][0] == verdict


@pytest.fixture
def out(here):
    return shutil.copytree(ROOT / "fixtures/healthy", here / "out")


def noted(out, file, **subject):
    write_replay(out, msgspec.structs.replace(answered(**subject), file=file), None)
    return asrun.verify("out")


def test_a_file_that_replays_wrongly_fails_until_it_is_replayed_again(out):
    assert errors(noted(out, ".", scale=0)) == [("replayed_outputs", "outputs")]
    assert not noted(out, "other.gguf").ok
    report = noted(out, ".")
    assert report.ok
    assert [replay.file for replay in report.replays] == ["other.gguf", "."]
    assert "outputs: 100% ± 0% of the fine-tune's effect" in str(report)
    assert manifest("verify", "out", "--format=html").output.count("<circle") == 128
    assert "outputs confirmed" in manifest("verify", "out", "--format=markdown").output


def test_a_server_that_replays_wrongly_is_a_warning_unless_the_policy_requires_it(out, here):
    (here / "policy.json").write_text(json.dumps({"require": ["outputs"]}))
    required = [("required-field", "outputs")]
    assert errors(asrun.verify("out", policy="policy.json")) == required

    report = noted(out, None, scale=0)
    assert (report.ok, [each.code for each in warnings(report)]) == (True, ["replayed_outputs"])
    assert errors(asrun.verify("out", policy="policy.json")) == required

    noted(out, None, noise=0.5, bits=4, shift=0.05)
    assert errors(asrun.verify("out", policy="policy.json")) == required

    noted(out, None)
    assert asrun.verify("out", policy="policy.json").ok
