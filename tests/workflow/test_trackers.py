"""`--track`, with each tracker's own client. `.ci/full workflow` installs them."""

import gzip
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytest.importorskip("torch")

import asrun
from runs import MANIFEST, call, errors, manifest, python, warnings

pytestmark = pytest.mark.slow
LOOP = """
import os, torch
{begin}
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range(8):
    loss = net(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    {log}
os.makedirs("out", exist_ok=True)
torch.save(net.state_dict(), "out/model.pt")
{end}
"""


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(here, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(here / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def train(begin, log, end="", lr=0.01, flags=(), status=0):
    Path("train.py").write_text(LOOP.format(begin=begin, log=log, end=end))
    Path("run.yaml").write_text(f"lr: {lr}")
    return call(
        ".",
        *MANIFEST,
        "run",
        "--track",
        *flags,
        "--config=run.yaml",
        sys.executable,
        "train.py",
        status=status,
    )


def events_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(folder).Reload()


@pytest.mark.parametrize(
    ("client", "lr", "passed"), [("torch.utils.tensorboard", 0.01, 1), ("tensorboardX", 0.1, 0)]
)
def test_tensorboard_gets_the_verdict_inside_the_sealed_folder(client, lr, passed):
    pytest.importorskip("tensorboard"), pytest.importorskip(client)
    begin = f"from {client} import SummaryWriter\nboard = SummaryWriter('out/curves')"
    train(
        begin,
        "board.add_scalar('loss', loss.item(), step)",
        "board.add_scalars('a', {'b': 1}); board.close()",
        lr,
    )
    events, report = events_in("out/curves"), asrun.verify("out")
    assert len(events.Scalars("loss")) == 8
    assert [each.value for each in events.Scalars("asrun/passed")] == [passed]
    assert [each.value for each in events.Scalars("asrun/settings/contradicted")] == [1 - passed]
    (text,) = events.Tensors("asrun/manifest_digest/text_summary")
    assert text.tensor_proto.string_val == [report.manifest_digest.encode()]
    (page,) = Path("out").rglob("report.*.html")
    assert f"<title>{report.status.upper()}: out" in page.read_text()
    assert (errors(report), warnings(report)) == ([("step_rate", "lr")] * (1 - passed), [])


def test_a_run_that_fail_fast_stopped_shows_why():
    pytest.importorskip("tensorboard")
    begin = "from torch.utils.tensorboard import SummaryWriter\nboard = SummaryWriter('curves')"
    train(begin, "pass", lr=0.001, flags=["--fail-fast", "--dir=out"], status=1)
    assert [each.value for each in events_in("curves").Scalars("asrun/passed")] == [0]
    assert "step_rate" in next(Path("curves").rglob("report.*.html")).read_text()


def test_auto_sends_the_verdict_at_exit(here):
    pytest.importorskip("tensorboardX"), pytest.importorskip("tensorboard")
    begin = "import asrun; asrun.auto('out', track=True)\n"
    begin += "import tensorboardX\nboard = tensorboardX.SummaryWriter('curves')"
    python(here, "-c", LOOP.format(begin=begin, log="pass", end="board.close()"))
    assert [each.value for each in events_in("curves").Scalars("asrun/passed")] == [1]


def test_mlflow_gets_the_verdict_in_the_run_that_has_the_curves(here):
    mlflow = pytest.importorskip("mlflow")
    begin = (
        "import mlflow\nmlflow.set_tracking_uri('sqlite:///store.db')\nmlflow.start_run(run_name='parent')"
    )
    begin += "\nmlflow.start_run(run_name='fit', nested=True)"
    train(begin, "mlflow.log_metrics({'loss': loss.item()}, step)", "mlflow.end_run('KILLED')", lr=0.1)
    client = mlflow.MlflowClient(f"sqlite:///{here}/store.db")
    runs = {each.info.run_name: each for each in client.search_runs(["0"])}
    fit = runs["fit"]
    assert (runs.keys(), runs["parent"].data.metrics) == ({"parent", "fit"}, {})
    assert (fit.info.status, len(client.get_metric_history(fit.info.run_id, "loss"))) == ("KILLED", 8)
    assert (fit.data.tags["asrun/status"], fit.data.metrics["asrun/settings/need_attention"]) == ("fail", 1)
    assert "step_rate" in Path(client.download_artifacts(fit.info.run_id, "asrun/report.html")).read_text()


@pytest.mark.parametrize(
    ("client", "begin"),
    [
        ("mlflow", "mlflow.set_tracking_uri('sqlite:///out/store.db'); mlflow.log_metric('a', 1)"),
        ("tensorboardX", "tensorboardX.SummaryWriter('out/checkpoints/curves').close()"),
    ],
)
def test_a_store_that_is_sealed_with_the_model_is_left_alone(client, begin):
    pytest.importorskip(client)
    assert "is sealed with out" in train(f"import {client}; os.mkdir('out'); {begin}", "pass").stderr
    assert asrun.verify("out").ok


def test_a_step_that_does_not_train_gets_its_verdict_too(here):
    pytest.importorskip("tensorboardX"), pytest.importorskip("tensorboard")
    script = "import tensorboardX; tensorboardX.SummaryWriter('out/curves').close(); open('out/a.txt', 'w')"
    call(here, *MANIFEST, "run", "--track", "--dir=out", sys.executable, "-c", script)
    assert [each.value for each in events_in("out/curves").Scalars("asrun/passed")] == [0]
    assert [each.code for each in asrun.verify("out").findings] == ["nothing-checkable"]


def test_a_tracker_that_fails_changes_neither_the_status_nor_the_record():
    pytest.importorskip("tensorboardX")
    begin = (
        "import sys, tensorboardX\nsys.executable = 'gone'\ntensorboardX.SummaryWriter('out/curves').close()"
    )
    done = train(begin, "pass", flags=["--check"])
    assert "the verdict did not reach TensorBoard: FileNotFoundError" in done.stderr
    assert asrun.verify("out").ok


def test_a_tracker_that_hangs_is_given_up(here, monkeypatch):
    pytest.importorskip("tensorboardX")
    monkeypatch.setattr("asrun.launcher.tracking.PATIENCE", 0.01)
    Path("train.py").write_text(
        LOOP.format(begin="import tensorboardX", log="pass", end="tensorboardX.SummaryWriter()")
    )
    done = manifest("run", "--track", "--check", "--dir=out", sys.executable, "train.py")
    assert (done.exit_code, "it did not answer" in done.stderr) == (0, True)


def test_a_command_with_no_tracker_is_told_so():
    assert "not seen to log to any of W&B, MLflow, TensorBoard" in train("", "pass").stderr


class WandbServer(BaseHTTPRequestHandler):
    """Keeps one run as W&B's server does: each config and summary that arrives replaces the one before."""

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data)
        self.answer(self.stream(body) if "file_stream" in self.path else {"data": self.query(body)})

    def do_PUT(self):
        self.server.files[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({})

    def stream(self, body):
        run = self.server.run
        for name, part in body.get("files", {}).items():
            if name == "wandb-summary.json":
                run["summaryMetrics"] = part["content"][-1]
            elif name == "wandb-history.jsonl":
                run["history"][part["offset"] :] = part["content"]
        run["exitcode"] = body.get("exitcode", run.get("exitcode"))
        return {}

    def query(self, body):
        run, given, name = self.server.run, body.get("variables") or {}, body.get("operationName")
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "team"}}
        if name == "UpsertBucket":
            run.update({key: value for key, value in given.items() if value is not None})
            self.server.ids.add(run["name"])
            return {"upsertBucket": {"bucket": {"id": "1", "name": run["name"], "project": project}}}
        if name == "RunResumeStatus":
            tail = {"historyLineCount": len(run["history"]), "historyTail": json.dumps(run["history"][-1:])}
            rest = {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "wandbConfig": '{"t": {}}'}
            return {"model": project | {"bucket": run | tail | rest if "name" in run else None}}
        if name == "CreateRunFiles":
            address = f"http://127.0.0.1:{self.server.server_port}"
            files = [{"name": each, "uploadUrl": f"{address}/{each}"} for each in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        viewer = {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def answer(self, document):
        data = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbServer) as server:
        server.run, server.files, server.ids = {"history": []}, {}, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.shutdown()


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_wandb_gets_the_verdict_in_the_same_run_and_keeps_the_rest(here, server, mode):
    pytest.importorskip("wandb")
    os.environ["WANDB_MODE"] = mode
    begin = (
        "import wandb\nwandb.init(project='tests', name='mine', tags=['a'], config={'width': 4}, dir='out')"
    )
    begin += "\nwandb.define_metric('loss', summary='min'); wandb.summary['long'] = 'x' * 70_000"
    done = train(
        "os.mkdir('out')\n" + begin, "wandb.log({'loss': loss.item()})", "wandb.finish(3)", flags=["--check"]
    )
    assert "the verdict is in W&B" in done.stderr
    report = asrun.verify("out")
    if mode == "offline":
        python(here, "-m", "wandb", "sync", *Path().glob("**/offline-run-*"), env={"WANDB_MODE": "online"})
    run = server.run
    summary = json.loads(run["summaryMetrics"])
    assert (summary["asrun/status"], summary["asrun/manifest_digest"]) == ("pass", report.manifest_digest)
    assert b"<title>PASS: out" in server.files[f"/{summary['asrun/report']['path']}"]
    assert (len(server.ids), len(run["history"]), run["exitcode"]) == (1, 8, 3)
    assert summary["loss"] == {"min": min(json.loads(row)["loss"] for row in run["history"])}
    assert len(summary["long"]) == 70_000
    assert (run["displayName"], run["tags"], json.loads(run["config"])["width"]) == (
        "mine",
        ["a"],
        {"value": 4},
    )
    assert [each for each in report.findings if each.code in ("file-added", "file-changed")] == []
