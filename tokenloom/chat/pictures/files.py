"""A picture's file as people have it, to upright RGB. Its head is checked at once, and its pixels are decoded later.

Importing this loads Pillow.
"""

import hashlib
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tokenloom.errors import RequestError
from tokenloom.models.vision.picture import Picture

MAX_PIXELS = 2**26  # as decoded. A phone's sensor has 12, 48, 50 or 64 million, or is read at half size.
MAX_SIDE = 2**16 - 1  # as in JPEG and GIF. A row or a column costs as much as many pixels.
MAX_JPEG_PARTS = 100  # scans, or segments of EXIF data. One of a few bytes can cost a pass over the whole picture.
LOW_DETAIL = 512  # the longest side, as in OpenAI's API

# By a file's first bytes, since media types are often wrong. No other of Pillow's readers ever sees a request.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8": GifImagePlugin.GifImageFile,
}
_OTHER_FILES = {
    rb"....ftyp(hei|hev|mif1)": "a HEIC file",
    rb"....ftypavi": "an AVIF file",
    rb"RIFF....WAVE|ID3|\xff[\xf2\xf3\xfb]|OggS|fLaC|....ftypM4A": "sound",
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI": "video",
    rb"II\*\0|MM\0\*": "a TIFF file",
    rb"BM": "a BMP file",
    rb"%PDF": "a PDF file",
    rb"\s*<(\?xml|svg)": "an SVG file",
    rb"(?i)\s*<(!doctype|html)": "a web page",
    rb"\Z": "empty",
}
_Turn = Image.Transpose
# What makes a picture upright, by its EXIF orientation. From 5 on, width and height change places.
_TURNS = {2: _Turn.FLIP_LEFT_RIGHT, 3: _Turn.ROTATE_180, 4: _Turn.FLIP_TOP_BOTTOM}
_TURNS |= {5: _Turn.TRANSPOSE, 6: _Turn.ROTATE_270, 7: _Turn.TRANSVERSE, 8: _Turn.ROTATE_90}


def read_file(data: bytes, name: str) -> Picture:
    """`name` is what errors call it."""
    with _blaming(name):
        head = _open(data, name)
    orientation = _orientation(head)
    width, height = head.size[::-1] if orientation >= 5 else head.size

    def rgb() -> Image.Image:
        with _blaming(name):
            return _decode(_open(data, name), orientation)

    return Picture(hashlib.sha256(b"file " + hashlib.sha256(data).digest()).digest(), width, height, rgb)


def adopt(image: object, name: str) -> Picture:
    """A Python caller's own Pillow image."""
    if not isinstance(image, Image.Image):
        raise RequestError("messages", f"{name} must be a URL, bytes, a pathlib.Path or a Pillow image.")
    with _blaming(name):
        _check_size(image, name)
        rgb = _decode(image, _orientation(image))
        digest = hashlib.sha256(b"pixels %d %d " % rgb.size + rgb.tobytes()).digest()
        return Picture(digest, *rgb.size, lambda: rgb)


def in_low_detail(picture: Picture) -> Picture:
    if (scale := LOW_DETAIL / max(picture.width, picture.height)) >= 1:
        return picture
    width, height = (max(1, round(side * scale)) for side in (picture.width, picture.height))
    return replace(
        picture,
        digest=hashlib.sha256(b"low detail " + picture.digest).digest(),
        width=width,
        height=height,
        rgb=lambda: picture.rgb().resize((width, height), Image.Resampling.BICUBIC),
    )


def _open(data: bytes, name: str) -> Image.Image:
    reader = next((reader for start, reader in _READERS.items() if re.match(start, data[:16], re.S)), None)
    if reader is None:
        kind = next((kind for start, kind in _OTHER_FILES.items() if re.match(start, data[:256], re.S)), "no picture")
        raise RequestError("messages", f"{name} is {kind}. This server reads PNG, JPEG, WebP and GIF.")
    if data.startswith(b"\xff") and max(data.count(b"\xff\xda\0"), data.count(b"Exif\0\0")) > MAX_JPEG_PARTS:
        problem = f"has more than {MAX_JPEG_PARTS} scans or segments of EXIF data. Save it again as a plain JPEG."
        raise RequestError("messages", f"{name} {problem}")
    image = reader(io.BytesIO(data))
    # JPEG can be decoded at half size in a quarter of the memory, unless it is progressive.
    if MAX_PIXELS < image.width * image.height <= 4 * MAX_PIXELS and not image.info.get("progressive"):
        image.draft(None, (image.width // 2, image.height // 2))
    _check_size(image, name)
    return image


def _check_size(image: Image.Image, name: str) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        size = f"{image.width:,} by {image.height:,} pixels"
        limits = f"from 1 to {MAX_PIXELS:,}, with at most {MAX_SIDE:,} along a side"
        raise RequestError("messages", f"{name} has {size}, and may have {limits}. Scale it down.")


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture whose EXIF data is damaged, so we do too."""
    with suppress(Exception):
        # PNG's own method would decode the picture, to look for such data behind it.
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def _decode(image: Image.Image, orientation: int) -> Image.Image:
    """Of an animation, the first frame. What is transparent shows white, as on a page."""
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255
        values = np.asarray(image)
        clear = image.info.get("transparency")
        image = Image.fromarray((values >> 8).astype(np.uint8))
        if clear is not None:
            image.paste(255, mask=Image.fromarray(values == clear))
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    else:
        image = image.convert("RGB")
    image.info = {}  # or whoever takes it might turn it again
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # a decoder may fail in any way on a damaged file
        raise RequestError("messages", f"{name} is damaged or cut off: {error!s:.200}") from None
