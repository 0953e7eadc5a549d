"""Files as people save them become the pixels that a viewer shows."""

import base64
import struct
import zlib
from io import BytesIO
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms
from pillow_heif import from_bytes

from runtime_host.chat.gallery import _content
from runtime_host.chat.images import Image as Attachment
from runtime_host.chat.pixels import decode
from support.vision import picture, saved

UPRIGHT = np.asarray(picture(size=(48, 32)))
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}
"""What a camera stores with each EXIF orientation."""
GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def near(source, wanted, tolerance=0.0):
    found = np.asarray(decode(source), int)
    wanted = np.asarray(wanted)
    wanted = wanted if wanted.ndim == 3 else np.dstack([wanted] * 3)
    return found.shape == wanted.shape and np.abs(found - wanted).mean() <= tolerance


def claiming(width, height):
    """A small PNG whose header has another size."""
    file = saved(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("format", "loss"), [("PNG", 0), ("TIFF", 0), ("JPEG", 12), ("WEBP", 12), ("AVIF", 12), ("HEIF", 13)]
)
def test_every_exif_orientation_is_turned_upright(format, loss):
    for orientation, stored in STORED.items():
        (exif := Image.Exif())[274] = orientation
        assert near(saved(Image.fromarray(stored), format, exif=exif.tobytes()), UPRIGHT, loss), orientation


def test_a_pillow_image_is_turned_and_left_as_it_was():
    (image := Image.fromarray(STORED[6])).getexif()[274] = 6
    assert near(image, UPRIGHT) and image.size == (32, 48) and image.getexif()[274] == 6


def test_damaged_tags_do_not_spoil_an_image():
    assert near(saved(Image.fromarray(UPRIGHT), exif=b"Exif\0\0nonsense"), UPRIGHT)


def test_what_is_transparent_lies_on_white():
    black = np.zeros_like(GREYS)
    assert near(saved(Image.fromarray(np.dstack([black] * 3 + [GREYS]))), 255 - GREYS)
    assert near(saved(Image.fromarray(np.dstack([black, GREYS]))), 255 - GREYS)
    keyed = np.where(GREYS == 7, 255, GREYS)
    for format in "PNG", "GIF":
        assert near(saved(Image.fromarray(GREYS).convert("P"), format, transparency=7), keyed)
    assert near(saved(Image.fromarray(GREYS), transparency=7), keyed)
    assert near(saved(Image.fromarray(GREYS.astype(np.uint16) * 257), transparency=7 * 257), keyed)


def test_greys_palettes_inks_and_deep_samples_become_rgb():
    assert near(saved(Image.fromarray(GREYS)), GREYS)
    assert near(saved(Image.fromarray(GREYS > 99)), (GREYS > 99) * 255)
    for order, format in ("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF"):
        assert near(saved(Image.fromarray((GREYS.astype(np.uint16) * 257).astype(order)), format), GREYS)
    (indexed := Image.fromarray(GREYS)).putpalette((palette := UPRIGHT.reshape(-1, 3)[:256]).tobytes())
    for format in "PNG", "GIF", "BMP":
        assert near(saved(indexed, format), palette[GREYS])
    inks = Image.frombytes("CMYK", (48, 32), np.dstack([255 - UPRIGHT, np.zeros((32, 48), np.uint8)]).tobytes())
    assert near(saved(inks, "TIFF"), UPRIGHT) and near(saved(inks, "JPEG", quality=95), UPRIGHT, 3)


def test_a_cameras_second_picture_is_no_frame():
    assert near(saved(Image.fromarray(UPRIGHT), "MPO", save_all=True, append_images=[picture(1)]), UPRIGHT, 12)


def test_a_heic_photo_is_read_in_tiles_in_ten_bits_and_beside_other_pictures():
    large = picture(size=(300, 200))
    assert near(saved(large, "HEIF", quality=90, tile_size=128), large, 3)
    assert near(saved(picture(1), "HEIF", quality=90, save_all=True, append_images=[large], primary_index=1), large, 3)
    deep = from_bytes("RGB;16", large.size, (np.asarray(large, np.uint16) * 257).tobytes())
    deep.save(file := BytesIO(), quality=90)
    assert near(file.getvalue(), large, 3)


def with_swapped_primaries():
    """An ICC profile in which the first channel is sRGB's blue, and the third its red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = profile.replace("sRGB".encode("utf-16-be"), "Test".encode("utf-16-be"))
    return renamed.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize(("format", "loss"), [("PNG", 0.5), ("TIFF", 0.5), ("JPEG", 12), ("AVIF", 12), ("HEIF", 13)])
def test_a_colour_profile_is_applied(format, loss):
    assert near(saved(Image.fromarray(UPRIGHT[..., ::-1]), format, icc_profile=with_swapped_primaries()), UPRIGHT, loss)


def test_an_srgb_a_damaged_or_an_unsuitable_profile_changes_nothing():
    usual = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in usual, b"nonsense", with_swapped_primaries()[:300]:
        assert near(saved(Image.fromarray(UPRIGHT), icc_profile=profile), UPRIGHT)
    inks = Image.fromarray(UPRIGHT).convert("CMYK")
    assert near(saved(inks, "TIFF", icc_profile=with_swapped_primaries()), UPRIGHT)


def test_data_urls_as_clients_write_them():
    plain = base64.b64encode(file := saved(picture())).decode()
    for url in (
        f"data:application/octet-stream;base64,{plain}",
        f" data:image/jpg;charset=utf-8; base64, {plain}\n",
        f"data:;base64,{base64.encodebytes(file).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(file).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(base64.encodebytes(file), safe='')}",
        f"data:image/jpeg;base64,data:image/png;base64,{plain}",
    ):
        assert _content(Attachment.of(url).source)[0] == file


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "none of JPEG"),
        (b"<svg/>", "none of JPEG"),
        (saved(picture(), "EPS"), "none of JPEG"),
        (saved(picture())[:-200], "damaged"),
        (saved(picture(), "JPEG")[:-200], "damaged"),
        (saved(picture(), "HEIF")[:-200], "damaged"),
        (saved(picture(), "HEIF")[:100], "HEIC.*header is damaged"),
        (saved(picture(), "GIF", save_all=True, append_images=[picture(1)]), "several frames"),
        (saved(picture().convert("F"), "TIFF"), "32 bits"),
        (claiming(9000, 9000), "80 million pixels"),
        (claiming(60_000, 60_000), "80 million pixels"),
        (claiming(70_000, 1), "on a side"),
        (Image.new("RGB", (0, 4)), "no pixels"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_cannot_be_shown_says_why(source, cause):
    with pytest.raises(ValueError, match=cause):
        decode(source)
