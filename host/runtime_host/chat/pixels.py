"""From an image's file to its tiles. Only a request that has an image imports this, and Pillow."""

from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener

from runtime_host.routing import explain
from runtime_host.spec import Media, Tiling

from .images import LONGEST_SIDE, MOST_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
"""Pillow knows others, some of which start another program."""
WITH_PRIMARY = ("MPO", "HEIF")
"""Beside the photo, a camera may store a preview, a depth map or the other eye's view in these."""
TURNS = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
"""What the EXIF orientations from 2 call for."""
TOO_LARGE = f"it has more than {MOST_PIXELS // 10**6} million pixels, or more than {LONGEST_SIDE} on a side"

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def decode(source: Any) -> Image.Image:
    """A file's bytes or an Image, as a viewer shows it: upright, on white, and in 8-bit sRGB. Raises ValueError."""
    try:
        image = Image.open(BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        if not 0 < image.width * image.height <= MOST_PIXELS or max(image.size) > LONGEST_SIDE:
            raise ValueError(TOO_LARGE if min(image.size) else "it has no pixels")
        if image is not source and image.format not in WITH_PRIMARY and getattr(image, "is_animated", False):
            raise ValueError("it has several frames or pages, so send each as an image of its own")
        _load(image)
        turn, image = _turn(image), _in_srgb(image)
        return image if turn is None else image.transpose(turn)
    except UnidentifiedImageError:
        raise ValueError(
            f"it is none of {', '.join(FORMATS).replace('HEIF', 'HEIC')}, or its header is damaged"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(TOO_LARGE) from None
    except ValueError:
        raise
    except Exception as error:  # What a damaged file raises depends on its decoder.
        raise ValueError(f"it is damaged ({explain(error)})") from error


def cut(image: Image.Image, tiling: Tiling) -> list[Media]:
    for size in tiling.sizes:
        image = image.resize(size, tiling.resample)
    return [
        Media(size, image.crop(box).resize(size, tiling.resample).tobytes(), rows) for box, size, rows in tiling.tiles
    ]


def _load(image: Image.Image) -> None:
    try:
        image.load()
    except ValueError as error:  # libheif reports damage so.
        raise OSError(str(error).strip()) from error


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` writes all the tags again, and so fails on a camera's odd ones."""
    with suppress(Exception):  # A viewer shows an image whatever is wrong with its tags.
        return Image.Transpose[dict(enumerate(TURNS, 2))[image.getexif()[ExifTags.Base.Orientation]]]
    return None


def _in_srgb(image: Image.Image) -> Image.Image:
    """Phones store Display P3, and cameras Adobe RGB. Like a viewer, it passes over a profile that is damaged."""
    flat = image if image.mode == "CMYK" else _in_rgb(image)
    with suppress(OSError, TypeError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(BytesIO(image.info.get("icc_profile") or b""))
        if "sRGB" not in (profile.profile.profile_description or ""):  # Converting would only add rounding errors.
            samples = flat.convert("L") if profile.profile.xcolor_space == "GRAY" else flat
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), samples.mode, "RGB").apply(samples)
    return _in_rgb(flat) if flat.mode == "CMYK" else flat


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its samples are signed or have 32 bits, so save it with 8 or 16")
    if image.mode.startswith("I;16"):  # Pillow would clip these, and not scale them.
        samples, clear = np.asarray(image), image.info.get("transparency", -1)
        image = Image.fromarray(np.where(samples == clear, 255, (samples >> 8).astype(np.uint8)))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page
