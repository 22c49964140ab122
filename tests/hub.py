"""A small server on this machine, which the real Hub client takes for the Hub."""

import base64
import hashlib
import http.server
import json
import threading
from contextlib import contextmanager

import huggingface_hub.file_download
import transformers


class _Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file(with_body=False)

    def do_GET(self):
        if "/resolve/" in self.path:
            self.send_file(with_body=True)
        elif "/tree/" in self.path:
            names = files_of(self.server)
            self.reply([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names])
        else:
            self.reply({"id": "me/model", "sha": "0" * 40, "private": self.server.is_private})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.tokens.add(self.headers["Authorization"])
        if "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            files = [{"path": file["path"]} | regular for file in json.loads(body)["files"]]
            self.reply({"files": files})
            return
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                self.apply(line["key"], line["value"])
        url = f"{self.server.address}/me/model"
        self.reply({"url": url, "commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40})

    def apply(self, operation, value):
        if operation == "file":
            content = base64.b64decode(value["content"])
            path = self.server.folder / value["path"]
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
            self.server.received.append((value["path"], content))
        elif operation == "deletedFile":
            (self.server.folder / value["path"]).unlink()

    def send_file(self, with_body):
        content = (self.server.folder / self.path.partition("/resolve/main/")[2]).read_bytes()
        self.send_response(200)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if with_body:
            self.wfile.write(content)

    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


def files_of(hub):
    paths = (path for path in hub.folder.rglob("*") if path.is_file())
    return {path.relative_to(hub.folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def serving(folder, monkeypatch):
    """It has one repository, me/model, which is public unless a test sets `is_private`."""
    folder.mkdir()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.folder = folder
        server.tokens = set()
        server.received = []  # the name and the content of every file of every commit
        server.is_private = False
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True, raising=False)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (huggingface_hub.constants, huggingface_hub.file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        # transformers' own calls go through clients that were made before this.
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.address)
        if hasattr(transformers.utils.hub, "hf_api"):
            monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", server.address)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
