"""Pictures as people have them."""

import base64
import io
import struct
import tracemalloc
from unittest import mock
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tests.chat.pictures.drawing import asking, data_url, part, plain, png, saved
from tokenloom.chat.pictures import files
from tokenloom.chat.pictures.sources import open_all
from tokenloom.errors import RequestError

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


def opened(*values):
    [message] = open_all(asking(*({"type": "image", "image": value} for value in values)), ())
    return [each["image"] for each in message["content"]]


def pixels(value):
    [picture] = opened(value)
    image = picture.rgb()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return np.asarray(image).astype(int)


def row(mode, *values):
    image = Image.new(mode, (len(values), 1))
    image.putdata(values)
    return image


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_is_known_by_its_bytes_whatever_its_media_type_says(kind):
    assert abs(pixels(data_url(saved(plain((200, 30, 90)), kind))) - (200, 30, 90)).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_phone_s_rotation_is_undone(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(NOISE, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(pixels(data), upright) and np.array_equal(pixels(Image.open(io.BytesIO(data))), upright)


def test_damaged_exif_data_does_not_cost_the_picture():
    assert np.array_equal(pixels(saved(NOISE, exif=b"Exif\0\0not a TIFF head")), NOISE)


RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(row("RGBA", (*RED, 255), (0, 0, 0, 0), (0, 0, 0, 51))), [RED, WHITE, (204,) * 3]),
        (saved(row("RGBA", (*RED, 255), (0, 0, 0, 0)), "GIF"), [RED, WHITE]),
        (saved(row("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP", lossless=True), [RED, WHITE]),
        (saved(row("RGB", RED, (0, 0, 0)), transparency=(0, 0, 0)), [RED, WHITE]),
        (saved(row("LA", (9, 255), (9, 0))), [(9, 9, 9), WHITE]),
        (saved(row("L", 0, 77)), [(0, 0, 0), (77,) * 3]),
        (saved(row("1", 0, 255)), [(0, 0, 0), WHITE]),
        (png(2, 1, struct.pack(">BHH", 0, 0x4000, 0xFFFF), 16, 0), [(64,) * 3, WHITE]),
        (png(1, 1, struct.pack(">BHHH", 0, 0xFFFF, 0x8000, 0), 16), [(255, 128, 0)]),
        (saved(row("I;16", 0x4000, 0), transparency=0), [(64,) * 3, WHITE]),
        (saved(row("CMYK", (0, 255, 255, 0)), "JPEG"), [RED]),
        (saved(row("RGB", RED), "GIF", save_all=True, append_images=[row("RGB", WHITE)]), [RED]),
        (saved(row("RGB", RED), "MPO", save_all=True, append_images=[row("RGB", WHITE)]), [RED]),
    ],
    ids=range(13),
)
def test_every_kind_of_pixel_looks_as_it_would_on_a_white_page(data, expected):
    assert abs(pixels(data)[0] - expected).max() <= 1


def test_each_way_to_write_a_file_as_text_gives_the_same_picture(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := saved(NOISE) + b"\0" * 2**20)  # more than one slice of base64
    text = base64.b64encode(data).decode()
    forms = [text.rstrip("="), base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode(), quote(text)]
    urls = [f"data:image/jpeg;charset=utf-8;base64,{form}" for form in forms]
    pictures = opened(data, path, text, f" DATA:;BASE64,{text}\n", f"data:image/png,{quote(data)}", *urls)
    assert len({picture.digest for picture in pictures}) == 1


def test_percent_escapes_take_little_more_memory_than_their_text():
    data = saved(NOISE) + b"\xff%" * 2**17
    url, expected = f"data:image/png,{quote(data)}", opened(data)[0].digest
    tracemalloc.start()
    try:
        assert opened(url)[0].digest == expected
        assert tracemalloc.get_traced_memory()[1] < 8 * len(url)
    finally:
        tracemalloc.stop()


def with_more_scans(count):
    data = saved(NOISE, "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


def test_a_progressive_jpeg_may_have_many_more_scans_than_encoders_write():
    assert pixels(with_more_scans(60)).shape == (24, 40, 3)


def test_images_with_the_same_bytes_in_another_shape_have_another_digest():
    assert len({picture.digest for picture in opened(plain("red", (2, 3)), plain("red", (3, 2)), NOISE)}) == 3


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([png(9000, 9000)], "picture 1 has 9,000 by 9,000 pixels"),
        ([png(1, 2**26)], "picture 1 has 1 by 67,108,864 pixels"),
        ([with_more_scans(200)], "more than 100 scans"),
        ([saved(NOISE, "JPEG").replace(b"\xff\xdb", b"\xff\xe1\0\x08Exif\0\0" * 200 + b"\xff\xdb", 1)], "EXIF"),
        ([png(8064, 6048)] * 23, "pixels in all"),
        ([png(1, 1)] * 257, "257 pictures, and at most 256"),
        ([png(1, 1), b"Hello"], "picture 2 is no picture"),
        ([b"\x89PNG\r\n"], "damaged"),
        ([b"\0\0\0\x18ftypheic"], "is a HEIC file"),
        ([b"\0\0\0\x18ftypmp42"], "is video"),
        ([b"RIFF\0\0\0\0WAVE"], "is sound"),
        ([saved(NOISE, "TIFF")], "is a TIFF file"),
        (["data:image/png;base64,"], "is empty"),
        (["data:image/png;base64,iVBOR w0*"], "not valid base64"),
        ([None], "needs a URL"),
        ([object()], "must be a URL, bytes"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_decoding(values, problem):
    with mock.patch.object(ImageFile.ImageFile, "load") as load, pytest.raises(RequestError, match=problem):
        opened(*values)
    assert not load.called


def test_text_is_never_opened_as_a_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(NOISE))
    for given in (part(str(path)), part(path.as_uri()), {"type": "image", "path": str(path)}):
        with pytest.raises(RequestError, match="never opened as a path"):
            open_all(asking(given), ["localhost"])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_was_cut_off_is_refused(kind):
    data = saved(NOISE, kind)
    with pytest.raises(RequestError, match="picture 1 is damaged or cut off"):
        pixels(data[: len(data) * 3 // 4])


def test_a_photograph_past_the_limit_is_read_at_half_size(monkeypatch):
    monkeypatch.setattr(files, "MAX_PIXELS", 400)
    assert pixels(saved(NOISE, "JPEG")).shape == (12, 20, 3)
    with pytest.raises(RequestError, match="40 by 24 pixels"):
        pixels(saved(NOISE, "JPEG", progressive=True))
