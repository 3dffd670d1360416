"""A reference that needs no model, and a server on loopback that answers from it."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from asrun_schema.probe_evidence.replay import (
    Encoded,
    FixedInput,
    Prediction,
    ReferenceInputs,
    ReferenceOutputs,
    Replay,
    SeenPrompt,
    SeenStops,
)
from asrun_verify.judging.replays import judged

PIECES = ["<s>", "</s>", "user", ":", " Hi", " bot", ".", " wonderful", *(f" w{n}" for n in range(30))]
BOS, END, FULL_STOP = 0, 1, 6
PROMPT, ANSWER = [0, 2, 3, 4, 1, 5, 3], [7, *range(8, 38), 6]
COMPARED = [8, 9, 10, 11]


def encoded(ids):
    return Encoded([*ids], [PIECES[each] for each in ids])


def reference(shift=1.0):
    draw = random.Random(0)
    given = FixedInput([{"role": "user", "content": "Hi"}], encoded(PROMPT), encoded(ANSWER))
    predictions = []
    for position in range(len(ANSWER)):
        base = [draw.uniform(-9, -7) for _ in COMPARED]
        predictions.append(Prediction(0, position, COMPARED, [b + draw.gauss(0, shift) for b in base], base))
    inputs = ReferenceInputs([given], True, encoded([END]), [(0, 2)])
    return Replay("it", None, inputs, ReferenceOutputs("Model", 32, predictions, [0]))


def scaled(prediction, scale):
    return [b + scale * (t - b) for b, t in zip(prediction.base, prediction.trained, strict=True)]


def answered(scale=1.0, noise=0.0, bits=16, shift=1.0):
    """The replay of a subject with so much of the fine-tune, and so much noise."""
    replay, draw = reference(shift), random.Random(1)
    replay.bits, replay.prompts = bits, [SeenPrompt(len(PROMPT), PROMPT, encoded(PROMPT).pieces)]
    replay.stops = SeenStops(True, encoded([END]), lists_all=True)
    rows = replay.outputs.predictions
    replay.values = [[value + draw.gauss(0, noise) for value in scaled(each, scale)] for each in rows]
    replay.floors = [None] * len(rows)
    return replay


def results(replay):
    return {field.name: (field.verdict, field.pairs[0].observed) for field in judged(replay)}


@contextmanager
def serving(answer):
    """`answer(route, body, handler)` returns a document, or None for 404, or False if it has replied."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            document = answer(self.path, json.loads(body or "null"), self)
            if document is not False:
                self.reply(404 if document is None else 200, json.dumps(document))

        do_POST = do_GET

        def reply(self, status, text, **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())
            return False

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
