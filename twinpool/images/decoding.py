"""From an image's file to the pixels that a viewer would show. It runs in a sandbox."""

import base64
import io
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from engine.errors import first_line
from twinpool.images.sources import MAX_PIXELS

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_TOO_LARGE = f"has more pixels than the limit of {MAX_PIXELS:,}"


def file_in(data_url: str) -> bytes:
    """Its media type is not read, since clients often give a wrong one. Raises `ValueError`."""
    header, _, payload = data_url.partition(",")
    data = unquote_to_bytes(payload)
    if not header.strip().lower().endswith("base64"):
        return data
    try:
        return base64.b64decode(b"".join(data.split()) + b"=" * 2, altchars=b"-_")
    except ValueError:
        raise ValueError("is not valid base64") from None


def decode(file: bytes) -> Image.Image:
    """Upright, in sRGB and on white; of an animation, the first frame. Raises `ValueError`."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height <= MAX_PIXELS:  # So far, only the header has been read.
            image.load()
            return _in_rgb(_upright(image))
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise ValueError("is not a JPEG, PNG, WebP or GIF file") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow has no one type for a damaged file.
        raise ValueError(f"is damaged: {first_line(error)}") from None
    raise ValueError(_TOO_LARGE)


def _upright(image: Image.Image) -> Image.Image:
    with suppress(SyntaxError, ValueError, TypeError, OSError):  # A viewer ignores damaged EXIF data.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # As it does a damaged profile.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image
