import base64
import io
import random
import struct
import zlib
from contextlib import suppress
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.images import file_of, picture
from twinpool.images.decoding import decode, file_in

PICTURE = picture(1)


def distance(image, other):
    assert image.mode == "RGB" and image.size == other.size
    return np.abs(np.asarray(image, float) - np.asarray(other.convert("RGB"), float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_each_format(format):
    assert distance(decode(file_of(PICTURE, format)), PICTURE) < (3 if format in ("JPEG", "WEBP") else 1e-9)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_a_photograph_is_turned_upright(format, orientation, turn):
    (exif := Image.Exif())[0x0112] = orientation
    assert distance(decode(file_of(PICTURE.rotate(turn, expand=True), format, exif=exif)), PICTURE) < 3


def test_grey_cmyk_and_sixteen_bits():
    grey = PICTURE.convert("L")
    assert distance(decode(file_of(grey)), grey) == 0
    assert distance(decode(file_of(PICTURE.convert("1"))), PICTURE.convert("1")) == 0
    assert distance(decode(file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), grey) == 0
    assert distance(decode(file_of(PICTURE.convert("CMYK"), "JPEG", quality=95)), PICTURE) < 3


def test_what_is_transparent_is_white_whatever_colour_lies_under_it():
    assert decode(file_of(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(file_of(Image.new("RGBA", (2, 2), (0, 0, 255, 51)))).getpixel((0, 0)) == (204, 204, 255)
    assert decode(file_of(Image.new("LA", (2, 2), (0, 51)))).getpixel((0, 0)) == (204, 204, 204)
    for format in ("GIF", "PNG"):
        assert (
            decode(file_of(Image.new("P", (2, 2), 0), format, transparency=0)).getpixel((0, 0)) == (255,) * 3
        )


def test_a_colour_profile_is_applied_and_a_damaged_one_is_not():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    red = Image.new("RGB", (2, 2), "red")
    assert distance(decode(file_of(red, icc_profile=red_for_blue)), Image.new("RGB", (2, 2), "blue")) < 1
    assert distance(decode(file_of(red, icc_profile=b"nonsense")), red) == 0


def test_an_animation_is_its_first_frame():
    assert distance(decode(file_of(PICTURE, "GIF", save_all=True, append_images=[picture(2)])), PICTURE) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 10_000, 1 << 20])
def test_too_many_pixels_are_refused_from_the_header(side):
    file, header = file_of(PICTURE), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    with pytest.raises(ValueError, match="more pixels than the limit of 67,108,864"):
        decode(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_a_value_error_or_still_an_image(format):
    file, rng = file_of(PICTURE, format), random.Random(0)
    with pytest.raises(ValueError, match="is damaged"):
        decode(file[: len(file) // 2])
    for _ in range(100):
        damaged = bytearray(file)
        damaged[rng.randrange(len(file))] ^= 1 << rng.randrange(8)
        with suppress(ValueError):
            assert decode(bytes(damaged)).mode == "RGB"


@pytest.mark.parametrize("file", [b"", b"<svg/>", file_of(PICTURE, "TIFF"), file_of(PICTURE, "BMP")], ids=len)
def test_other_formats_are_not_opened(file):
    with pytest.raises(ValueError, match="not a JPEG, PNG, WebP or GIF"):
        decode(file)


def test_a_data_url_as_clients_write_it():
    file = file_of(PICTURE) + b"?"
    plain = base64.b64encode(file).decode()
    wrapped, for_urls = base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()
    for payload in (plain, plain.rstrip("="), wrapped, for_urls, quote(plain, safe="")):
        assert file_in(f"data:image/jpeg;BASE64,{payload}") == file
    assert Image.open(io.BytesIO(file_in(f"data:image/png,{quote(file)}"))).size == PICTURE.size
    with pytest.raises(ValueError, match="not valid base64"):
        file_in("data:;base64,A")
