"""Buckets, against moto's S3 server on loopback, with faults put in front of it."""

import json
import logging
import subprocess
import sys
import threading
import uuid

import pytest

import asrun
from asrun_verify.artifacts import fingerprint
from asrun_verify.notes.store import store_beside
from asrun_verify.storage import remote, tree
from asrun_verify.storage.parsed_files import Files
from asrun_verify.verify import Options, verify
from shipped.saved_runs import codes, manifest, recorded, unrecorded, verdicts, weights

MEBI_FLOATS = 1 << 18


class Server:
    def __init__(self, app):
        self.app, self.reads, self.faults = app, [], {}

    def __call__(self, environ, respond):
        request = f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        if environ["REQUEST_METHOD"] == "GET":
            self.reads.append((environ["PATH_INFO"], environ.get("HTTP_RANGE")))
            for part, statuses in self.faults.items():
                if part in request and statuses:
                    respond(statuses.pop(), [("Content-Length", "0")])
                    return [b""]
        return self.app(environ, respond)


@pytest.fixture(scope="module")
def endpoint():
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(moto.DomainDispatcherApplication(moto.create_backend_app))
    http = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    yield server, f"http://127.0.0.1:{http.server_port}"
    http.shutdown()


@pytest.fixture
def s3(endpoint, monkeypatch, tmp_path):
    import s3fs

    server, url = endpoint
    settings = {
        "ENDPOINT_URL": url,
        "ENDPOINT_URL_S3": url,
        "EC2_METADATA_DISABLED": "true",
        "MAX_ATTEMPTS": "1",
    }
    settings |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    settings |= {"CONFIG_FILE": str(tmp_path / "none"), "SHARED_CREDENTIALS_FILE": str(tmp_path / "none")}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    server.fs, server.bucket = s3fs.S3FileSystem(), uuid.uuid4().hex
    server.fs.mkdir(server.bucket)
    server.faults.clear()
    return server


def upload(s3, folder):
    for file in folder.rglob("*"):
        if file.is_file():
            s3.fs.pipe_file(f"{s3.bucket}/{file.relative_to(folder.parent)}", file.read_bytes())
    s3.reads.clear()
    return f"s3://{s3.bucket}/{folder.name}"


def ranges(s3):
    return [span for path, span in s3.reads if path.endswith(".safetensors")]


def test_a_bucket_is_judged_as_the_directory_is_in_ranged_reads(s3, tmp_path):
    out = recorded(tmp_path / "out", count=20 * MEBI_FLOATS)
    url = upload(s3, out)
    report = asrun.verify(url)
    assert (report.status, verdicts(report)) == ("pass", verdicts(asrun.verify(out)))
    assert all(ranges(s3)) and len(set(ranges(s3))) == len(ranges(s3)) > 3

    s3.fs.pipe_file(f"{url}/model.safetensors", weights(1, 20 * MEBI_FLOATS))
    assert codes(asrun.verify(url)) == ["file-changed"]
    s3.reads.clear()
    quick = asrun.verify(url, quick=True)
    assert (quick.status, quick.skipped) == ("pass", ["model.safetensors"])
    assert "quick" in codes(quick, "warning") and len(ranges(s3)) <= 1


@pytest.mark.parametrize("part", ["config.json", "manifest.json", "p.jsonl", "provenance%2F"])
def test_a_passing_error_is_retried_and_a_lasting_one_is_never_a_missing_file(s3, tmp_path, part):
    url = upload(s3, recorded(tmp_path / "out"))
    s3.faults[part] = ["500 Internal Server Error"] * 2
    assert asrun.verify(url).ok
    assert not s3.faults[part]
    for status in ("500 Internal Server Error", "403 Forbidden", "404 Not Found"):
        s3.faults[part] = [status] * 100
        assert codes(asrun.verify(url)) == ["cannot-judge"]


def test_credentials_for_one_prefix_are_enough_but_an_outage_hides_no_note(s3, tmp_path):
    url = upload(s3, recorded(tmp_path / "out"))
    s3.faults["out.notes"] = ["403 Forbidden"] * 100
    report = asrun.verify(url)
    assert report.ok and "notes-absent" in codes(report, "warning")
    assert asrun.verify(url, notes=f"{url}.notes").status == "error"
    s3.faults["out.notes"] = ["500 Internal Server Error"] * 100
    assert asrun.verify(url).status == "error"


def test_a_file_that_is_really_gone_is_missing(s3, tmp_path):
    url = upload(s3, recorded(tmp_path / "out"))
    s3.fs.pipe_file(f"{url}/folder-marker/", b"")
    s3.fs.rm_file(f"{url}/config.json")
    assert codes(asrun.verify(url)) == ["file-missing"]
    assert "no such directory" in manifest("verify", f"{url}-not").output


def test_notes_diff_and_signatures_work_on_a_bucket(s3, tmp_path, make_keys):
    out, (private, public) = recorded(tmp_path / "out"), make_keys()
    url, other = upload(s3, out), upload(s3, recorded(tmp_path / "other", seed=1, mask="b"))
    assert manifest("diff", url, other).stdout.startswith("no effect")
    assert manifest("sign", url, "--key", private, "--signature", f"{url}.sig").exit_code == 0
    assert asrun.verify(out, signature=f"{url}.sig", public_key=public).signed_by
    before = s3.fs.find(url)
    assert manifest("annotate", url, "--field", "rows", "--wrong", "w", "--not-wrong", "n").exit_code == 0
    assert codes(asrun.verify(url)) == codes(asrun.verify(out, notes=f"{url}.notes")) == ["correction"]
    assert s3.fs.find(url) == before


def test_one_object_takes_a_note_that_its_local_copy_finds(s3, tmp_path):
    url, store = upload(s3, out := unrecorded(tmp_path / "out")), tmp_path / "store"
    asrun.annotate(f"{url}/config.json", field="rows", wrong="w", not_wrong="n", notes=store)
    assert "correction" in codes(asrun.verify(out / "config.json", notes=store))


def test_a_whole_bucket_is_audited(s3, tmp_path):
    upload(s3, recorded(tmp_path / "good"))
    upload(s3, recorded(tmp_path / "bad", rows_seen=1))
    result = manifest("verify", "--recursive", f"s3://{s3.bucket}", "--format", "json", "--jobs", 1)
    assert sorted(json.loads(line)["status"] for line in result.stdout.splitlines()) == ["fail", "pass"]


def test_notes_are_never_sought_in_a_strangers_bucket_or_repository():
    assert store_beside("s3://bucket/run/") == "s3://bucket/run.notes"
    assert store_beside("s3://bucket") is store_beside("hf://team/model") is None


def test_ranges_are_fetched_several_at_once(monkeypatch):
    monkeypatch.setattr(remote, "LARGEST_RANGE", 10)
    data, together = bytes(range(40)), threading.Barrier(remote.RANGES_AHEAD, timeout=60)

    def fetch(start, end):
        together.wait()
        return data[start:end]

    with remote._Ranges(fetch, 40, 0, 40) as stream:
        assert stream.read() == data


def test_quick_still_sees_a_wrong_size_and_a_correction(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "LARGE", 100)
    out = recorded(tmp_path / "out")
    (out / "model.safetensors").write_bytes(weights(0, 65))
    assert codes(asrun.verify(out, quick=True)) == ["file-changed"]
    asrun.annotate(bare := unrecorded(tmp_path / "bare"), field="rows", wrong="w", not_wrong="n")
    report = asrun.verify(bare, quick=True)
    assert (report.artifact_id, codes(report)) == (None, ["correction"])


def test_quick_keeps_every_reader_out_of_a_large_file(s3, tmp_path):
    out = recorded(tmp_path / "out", count=20 * MEBI_FLOATS)
    (out / "encoded.jsonl").write_text((json.dumps({"labels": [-100, 5] * 500}) + "\n") * 5000)
    report = asrun.verify(
        upload(s3, out), quick=True, base=unrecorded(tmp_path / "base", 1, 20 * MEBI_FLOATS)
    )
    assert (report.status, report.skipped) == ("pass", ["encoded.jsonl", "model.safetensors"])
    for name in report.skipped:
        spans = [span.removeprefix("bytes=").split("-") for path, span in s3.reads if path.endswith(name)]
        assert max(int(last) for _, last in spans) < tree.LARGE / 2


@pytest.mark.also_with_torch
def test_a_local_directory_loads_no_optional_library(tmp_path):
    code = "import sys, asrun; assert asrun.verify(sys.argv[1]).ok; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, recorded(tmp_path / "out")], text=True)
    assert not {"fsspec", "cryptography", "distributed"} & set(loaded.split())


def test_a_seal_and_a_signature_share_one_pass_over_the_weights(tmp_path, make_keys):
    out, (private, public) = recorded(tmp_path / "out", count=2 * MEBI_FLOATS), make_keys()
    manifest("sign", out, "--key", private, "--signature", tmp_path / "out.sig")
    read = []
    options = Options(signature=tmp_path / "out.sig", public_key=public)
    assert verify(out, options, lambda done, _: read.append(done)).signed_by
    assert max(read) == (out / "model.safetensors").stat().st_size


def test_a_base_in_a_bucket_is_known_from_a_few_short_ranges(s3, tmp_path):
    import numpy as np
    from safetensors.numpy import save_file

    tensors = {f"layers.{n}.weight": np.full((2048, 1024), n, "<f4") for n in range(4)}
    save_file(tensors, tmp_path / "model.safetensors")

    there = fingerprint.of_base(Files(remote.RemoteTree(upload(s3, tmp_path))))

    asked = [span.removeprefix("bytes=").split("-") for span in ranges(s3)]
    assert there == fingerprint.of_base(Files(tree.LocalTree(str(tmp_path))))
    assert len({row[2] for row in there.values()}) == len(tensors) == len(asked) - 1
    assert sum(int(last) - int(first) for first, last in asked) < remote.FIRST_RANGE + 4096 * len(tensors)
