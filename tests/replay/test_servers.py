"""The connection, and the servers that no test can start. Those answer here in their documented shapes."""

import json
import socket
import threading

import pytest
from made_up import COMPARED, END, PIECES, PROMPT, reference, results, scaled, serving

from asrun.replay.servers import server_at
from asrun.replay.servers.connection import Connection
from asrun.replay.subject import ask
from runs import manifest

KEY = "sesame-0pen"


def stand_in(owner, scale=1.0, prompt=PROMPT, ends=(END,)):
    predictions = reference().outputs.predictions

    def listed(ids):
        return zip(COMPARED, scaled(predictions[len(ids) - len(PROMPT)], scale), strict=True)

    def answer(route, body, _):
        if route == "/v1/models":
            return {"data": [{"id": "tuned", "owned_by": owner}]}
        if route == "/v1/chat/completions":
            return {"usage": {"prompt_tokens": len(prompt)}}
        if route == "/tokenize" and owner != "other":
            return {"tokens": prompt}
        if route == "/generate" and owner == "sglang":
            top = [[value, token, None] for token, value in listed(body["input_ids"])]
            return {"meta_info": {"output_top_logprobs": [top]}}
        if route != "/v1/completions":
            return None
        if body.get("logprobs"):
            name = (
                (lambda t: f"token_id:{t}") if body.get("return_tokens_as_token_ids") else PIECES.__getitem__
            )
            return {
                "choices": [{"logprobs": {"top_logprobs": [{name(t): v for t, v in listed(body["prompt"])}]}}]
            }
        (forced,) = map(int, body["logit_bias"])
        text, reason = ("", "stop") if forced in ends else (PIECES[forced] * 2, "length")
        return {
            "choices": [{"text": text, "finish_reason": reason}],
            "usage": {"completion_tokens": 2 - (not text)},
        }

    return answer


def replayed(answer):
    replay = reference()
    with serving(answer) as url:
        ask(server_at(Connection(f"{url}/v1/", 10), None), replay, print)
    return replay


def verdicts(answer):
    return [verdict for verdict, _ in results(replayed(answer)).values()]


@pytest.mark.parametrize("owner", ["vllm", "sglang", "other"])
def test_a_server_is_judged_as_far_as_it_shows(owner):
    shows_prompt = "unobserved" if owner == "other" else "confirmed"
    assert verdicts(stand_in(owner)) == [shows_prompt, "unobserved", "confirmed"]
    assert verdicts(stand_in(owner, 0, PROMPT[1:], ())) == ["contradicted"] * 3
    assert verdicts(stand_in(owner, ends=(END, 6)))[1] == "contradicted"


def test_a_servers_own_system_prompt_is_not_kept():
    (seen,) = replayed(stand_in("vllm", prompt=[0, *range(8, 38), *PROMPT[1:]])).prompts
    assert (seen.count, seen.ids) == (37, [0, *range(8, 14)])


def refusal(*words):
    done = manifest("replay", ".", "--format=json", *words)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.exit_code, finding["code"], KEY in done.output) == (2, "cannot-judge", False)
    return finding["message"]


def test_a_server_that_is_down(here):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot be reached" in refusal("--url", f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_server_that_never_finishes_its_answer(here):
    over = threading.Event()

    def trickle(_route, _body, handler):
        handler.reply(200, "")
        while not over.wait(0.02):
            handler.wfile.write(b" ")
        return False

    with serving(trickle) as url:
        message = refusal("--url", url, "--timeout=0.2")
        over.set()
    assert "did not answer /v1/models within 0.2 s" in message


@pytest.mark.parametrize(
    ("status", "said"),
    [(401, "it did not accept ASRUN_API_KEY"), (500, "status 500: no such key"), (302, "not followed")],
)
def test_the_key_goes_to_that_server_and_nowhere_else(here, monkeypatch, status, said):
    monkeypatch.setenv("ASRUN_API_KEY", KEY)
    asked = []

    def refuse(route, _body, handler):
        asked.append((route, handler.headers["Authorization"]))
        return handler.reply(status, f"no such key {KEY}", Location="/elsewhere")

    with serving(refuse) as url:
        assert said in refusal("--url", url)
    assert asked == [("/v1/models", f"Bearer {KEY}")]


@pytest.mark.parametrize(
    ("listing", "words", "said"),
    [
        ({"data": [{"id": "a"}, {"id": "b"}]}, [], "serves a, b; name one with --model"),
        ({"data": [{"id": "a", "owned_by": "vllm"}]}, ["--model=b"], "does not serve b; it serves a"),
        ({"data": [3]}, [], "answered in a form that asrun does not know"),
        (None, [], "lists no models"),
    ],
)
def test_a_model_that_cannot_be_chosen(here, listing, words, said):
    with serving(lambda route, *_: listing if route == "/v1/models" else None) as url:
        assert said in refusal("--url", url, *words)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--url", f"http://me:{KEY}@localhost"], "put the key in ASRUN_API_KEY"),
        (["--url", "file:///etc"], "must be a server's address"),
        (["--model", "a"], "goes with --url"),
        ([], "holds no model"),
    ],
)
def test_bad_usage(here, words, said):
    assert said in refusal(*words)
