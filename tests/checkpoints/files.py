"""Ways to write, alter and run a checkpoint, and a stand-in for the Hub."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.models.steps import logits_after, model_of
from tests.tiny import byte_tokenizer, tiny_config
from tokenloom.kernels.step import Chunk

QUANTIZED = Path(__file__).parents[1] / "data/quantized"
EXPORTED = QUANTIZED / "exported"
# A tiny Llama whose sizes are whole groups of 32.
GROUPED = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
GROUPED |= {"tie_word_embeddings": True}


def edit_weights(folder, edit, name="model.safetensors"):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    edit(weights)
    save_file(weights, folder / name, {"format": "pt"})


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def recorded(case, folder):
    """Write the checkpoint. Returns its quantization config, and the last logits of its makers' reading."""
    with safe_open(QUANTIZED / f"{case}.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    tensors = load_file(QUANTIZED / "dense.safetensors") | load_file(QUANTIZED / f"{case}.safetensors")
    logits = tensors.pop("logits")
    tiny_config(**GROUPED).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=settings)
    return settings, logits


def exported(case, folder):
    """Write the files that a maker's package saved. Returns the last logits of its own reading."""
    with safe_open(EXPORTED / f"{case}.safetensors", "pt") as file:
        for name, text in file.metadata().items():
            (folder / name).write_text(text)
    tensors = load_file(EXPORTED / f"{case}.safetensors")
    logits = tensors.pop("logits")
    byte_tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return logits


@torch.inference_mode()
def logits_of(name, tokens, adapter=0, **settings):
    chunk = Chunk(0, tokens, 0, len(tokens), range(64), outputs=len(tokens), adapter=adapter)
    return logits_after(model_of(name, threads=1, **settings), chunk)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@contextlib.contextmanager
def hub(folder, monkeypatch, failing=(), commit="1" * 40):
    """Serve `folder` as every repository on a Hub on loopback. A file named in `failing` gives an error.

    With "*" among them, every request gets a 503, and the client's waits between its retries are skipped.
    """
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer()

        def do_GET(self):
            self.wfile.write(self.answer())

        def answer(self):
            route = self.path.partition("?")[0]
            name = route.partition("/resolve/")[2].partition("/")[2]
            status, body, headers = 200, b"", {"X-Repo-Commit": commit}
            if "*" in failing:
                status, headers = 503, {}
            elif name in failing:
                status, headers = 501, {}  # one that the client does not spend half a minute retrying
            elif "/tree/" in route and "additional_chat_templates" not in route:
                files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
                body = json.dumps([{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]).encode()
            elif route.startswith("/api/") and "/tree/" not in route:
                body = json.dumps({"id": "owner/model", "sha": commit}).encode()
            elif name and (folder / name).is_file():
                body = (folder / name).read_bytes()
                headers["ETag"] = hashlib.sha256(body).hexdigest()
                fetched.append(name)
                if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                    status, headers["Content-Range"] = 206, f"bytes {part[1]}-{part[2]}/{len(body)}"
                    body = body[int(part[1]) : int(part[2]) + 1]
            else:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            return body

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, monkeypatch.context() as patch:
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr("huggingface_hub.constants.ENDPOINT", url)
        patch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder.parent / "cache"))
        patch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        patch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: 0}))
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield fetched
        finally:
            server.shutdown()
