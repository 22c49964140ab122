"""The real Hub client, against a small server on this machine."""

import base64
import http.server
import json
import threading

import huggingface_hub
import pytest

from fastgrpo.cli import main
from tests import bpe, tiny


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files = [
            {"type": "file", "path": path.name, "size": 1, "oid": "0"}
            for path in self.server.folder.iterdir()
        ]
        self.reply(
            files if "/tree/" in self.path else {"id": "me/model", "sha": "0" * 40, "siblings": []}
        )

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        server.tokens.add(self.headers["Authorization"])
        url = f"{server.address}/me/model"
        if "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": file["path"]} | regular for file in json.loads(body)["files"]]}
            )
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    (server.folder / line["value"]["path"]).write_bytes(
                        base64.b64decode(line["value"]["content"])
                    )
                elif line["key"] == "deletedFile":
                    (server.folder / line["value"]["path"]).unlink()
        return self.reply(
            {"url": url, "commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40}
        )

    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.folder, server.tokens = (
            f"http://127.0.0.1:{server.server_port}",
            tmp_path / "hub",
            set(),
        )
        server.folder.mkdir()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_merged(llama, hub, ids):
    llama.push_to_hub_merged(
        "me/model", tiny.tokenizer(), save_method="merged_16bit", token="hf_secret"
    )
    uploaded = tiny.plain(hub.folder).float().to(llama.device)
    assert tiny.distance(uploaded(ids).logits, llama(ids).logits) < 5e-3
    assert hub.tokens == {"Bearer hf_secret"}
    assert not any(b"hf_secret" in path.read_bytes() for path in hub.folder.iterdir())


def test_an_upload_replaces_old_shards_and_never_another_form(llama, hub):
    (hub.folder / "model-00001-of-00002.safetensors").touch()
    llama.push_to_hub_merged("me/model", token="hf_secret")
    assert [path.name for path in hub.folder.glob("*.safetensors")] == ["model.safetensors"]
    with pytest.raises(ValueError, match="me/model already holds a model"):
        llama.push_to_hub_merged("me/model", save_method="lora", token="hf_secret")
    assert (hub.folder / "model.safetensors").exists()


def test_an_upload_keeps_other_files_and_the_base_model(llama, hub):
    (hub.folder / "model_best.safetensors").touch()
    llama.push_to_hub_merged("me/model", token="hf_secret")
    before = {path.name: path.read_bytes() for path in hub.folder.iterdir()}
    assert "model_best.safetensors" in before
    llama.get_base_model().name_or_path = "Me/Model"
    with pytest.raises(ValueError, match="me/model holds the base model"):
        tiny.warm_up(llama, seed=9).push_to_hub_merged("me/model", token="hf_secret")
    assert {path.name: path.read_bytes() for path in hub.folder.iterdir()} == before


def test_the_command(llama, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    llama.save_lora(tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), "--push-to-hub", "me/model"]) == 0
    assert hub.tokens == {"Bearer hf_secret"}
    assert (hub.folder / "model.safetensors").exists()


def test_gguf(hub, tmp_path):
    model = tiny.load(bpe.save(tmp_path / "base", "llama", "llama3"))
    model.push_to_hub_gguf("me/model", quantization_method=["f16", "q8_0"], token="hf_secret")
    assert {path.name: path.read_bytes()[:4] for path in hub.folder.glob("*.gguf")} == {
        "model.F16.gguf": b"GGUF",
        "model.Q8_0.gguf": b"GGUF",
    }
