"""A stand-in for the Hub on loopback, for the real client. It keeps each repository in a folder."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

LARGE = (".safetensors", ".jsonl")
"""These go through Git LFS, as large files do."""


def entry(path, top):
    found = {"type": "directory", "path": path.relative_to(top).as_posix(), "oid": "0" * 40}
    if path.is_file():
        found |= {"type": "file", "size": path.stat().st_size}
        if path.name.endswith(LARGE):
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            found["lfs"] = {"oid": digest, "size": found["size"], "pointerSize": 130}
    return found


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, document, status=200, **headers):
        self.send(json.dumps(document).encode(), status, headers)

    def send(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if "/tree/main" in path and not self.server.refuses_lists:
            repository, _, inner = path.removeprefix("/api/models/").partition("/tree/main")
            top = Path(self.server.folder, repository)
            self.answer([entry(each, top) for each in (top / inner.strip("/")).rglob("*")])
        elif (file := Path(self.server.folder, path[1:].replace("/resolve/main", ""))).is_file():
            data = file.read_bytes()
            self.send(data, 200, {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": "0" * 40})
        else:
            self.answer({"error": "no such file"}, 404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.objects[self.path.rpartition("/")[2]] = self.body()
        self.answer({})

    def do_POST(self):
        body, path, url = self.body(), self.path.partition("?")[0], self.server.url
        if path == "/api/repos/create":
            self.answer({"url": f"{url}/team/{json.loads(body)['name']}"})
        elif "/preupload/" in path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = [{"path": p, "uploadMode": "lfs" if p.endswith(LARGE) else "regular"} for p in paths]
            self.answer({"files": [each | {"shouldIgnore": False} for each in modes]})
        elif path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            places = [
                each | {"actions": {"upload": {"href": f"{url}/lfs/{each['oid']}"}}} for each in objects
            ]
            self.answer({"transfer": "basic", "objects": places})
        elif "/commit/" in path:
            self.commit(path.removeprefix("/api/models/").partition("/commit/")[0], body)
        else:
            self.answer({})

    def commit(self, repository, body):
        rows = [json.loads(line) for line in body.splitlines()]
        if self.server.refuses_records and b"provenance/" in body:
            return self.answer({"error": "the quota is used up"}, 403)
        for kind, value in ((row["key"], row["value"]) for row in rows[1:]):
            path = Path(self.server.folder, repository, value["path"])
            path.parent.mkdir(parents=True, exist_ok=True)
            if kind == "deletedFile":
                path.unlink()
            else:
                is_large = kind == "lfsFile"
                path.write_bytes(
                    self.server.objects[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        Path(self.server.folder, repository, ".gitattributes").write_text("*.safetensors filter=lfs\n")
        return self.answer(
            {"commitUrl": f"{self.server.url}/{repository}/commit/{'0' * 40}", "commitOid": "0" * 40}
        )


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.objects, server.refuses_records = folder, {}, False
        server.refuses_lists = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
