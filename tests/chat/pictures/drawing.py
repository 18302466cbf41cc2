"""Pictures to send, and a stand-in for a model's eyes that keeps what it is shown."""

import base64
import io
import struct
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
from PIL import Image

from tests.tiny import byte_tokenizer, save, tiny_network
from tokenloom.chat import Chat
from tokenloom.kernels.step import Span

TEMPLATE = """{% for message in messages %}{{ message.role }}:
{%- for call in message.tool_calls %}{{ call.function.name }}{% endfor %}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{{- '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>{% endfor %}assistant:"""


def plain(colour, size=(8, 6)):
    return Image.new("RGB", size, colour)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(colour):
    return base64.b64encode(saved(plain(colour))).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data) if isinstance(data, str) else base64.b64encode(data).decode()}"


def png(width, height, rows=b"", depth=8, colour_type=2):
    """Written without Pillow. With no rows, it only claims its size."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def part(url, **more):
    return {"type": "image_url", "image_url": {"url": url} | more}


def asking(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


class Eyes:
    """A picture takes two tokens, whose embeddings go by its first pixel."""

    def __init__(self, placeholder="<image>", token=257):
        self.placeholder, self.markers, self._token = placeholder, [placeholder], token
        self.shown = []

    def text(self, picture):
        return self.placeholder * 2

    def spans(self, tokens, pictures, scope, adapter):
        starts = [at for at, token in enumerate(tokens) if token == self._token][::2]
        spans = []
        for start, picture in zip(starts, pictures, strict=True):
            self.shown.append(image := picture.rgb())
            rows = np.random.default_rng(image.getpixel((0, 0))).standard_normal((2, 72), np.float32)
            spans.append(Span(start, start + 2, embeddings=rows, digest=picture.digest))
        return spans

    def take_colours(self):
        shown, self.shown = self.shown, []
        return [image.getpixel((0, 0)) for image in shown]


@contextmanager
def seeing(folder):
    """Yields a tiny checkpoint's path, and the eyes that it has when it is loaded in the block."""
    path, tokenizer, eyes = save(tiny_network(), folder), byte_tokenizer(), Eyes()
    tokenizer.add_tokens(["<image>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    with mock.patch("tokenloom.runtime.runtime.Chat", lambda *given, **named: Chat(*given, **named | {"vision": eyes})):
        yield path, eyes
