import io
import re
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from tests.miniatures import encode, pixels
from tests.servers import library
from winnow.data_pipelines.images import UnusableImage, prepare_image


def quadrants(size=(96, 64)):
    """Four colours, so that any turn, flip or swap of channels shows."""
    colours = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (230, 230, 60)]], np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def shown(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def swapped_primaries():
    """A colour profile under which red is stored in the green channel."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "odd!".encode("utf-16-be"))


def heic(image):
    pillow_heif.from_pillow(image).save(buffer := io.BytesIO(), quality=90, chroma=444)
    return buffer.getvalue()


LARGE_TEXT = PngImagePlugin.PngInfo()
LARGE_TEXT.add_text("XML:com.adobe.xmp", " " * 2_000_000, zip=True)
RGB = quadrants()
GREY = RGB.convert("L")
DEEP = np.asarray(GREY).astype(np.uint16) * 257
CLEAR = Image.new("RGBA", RGB.size, (0, 0, 0, 0))
WHITE = Image.new("RGB", RGB.size, "white")
BLACK = Image.new("RGB", RGB.size)
KINDS = {
    "jpeg": (encode(RGB), RGB),
    "progressive": (encode(RGB, progressive=True), RGB),
    "jpeg without YCbCr": (encode(RGB, keep_rgb=True), RGB),
    "jpeg with a trailer": (encode(RGB) + b"<!-- served in 2 ms -->", RGB),
    "jpeg without its end": (encode(RGB)[:-2], RGB),
    "progressive without its end": (encode(RGB, progressive=True)[:-2], RGB),
    "large profile": (encode(RGB, "PNG", icc_profile=bytes(2_000_000)), RGB),
    "large text": (encode(RGB, "PNG", pnginfo=LARGE_TEXT), RGB),
    "heic": (heic(RGB), RGB),
    "webcam frame": (re.sub(rb"(?s)\xff\xc4.*(?=\xff\xda)", b"", encode(RGB)), RGB),
    "restart markers": (encode(RGB, restart_marker_blocks=2), RGB),
    "damaged exif": (encode(RGB, exif=b"Exif\0\0nonsense"), RGB),
    "damaged profile": (encode(RGB, icc_profile=b"nonsense"), RGB),
    "profile": (encode(RGB, icc_profile=swapped_primaries()), np.asarray(RGB)[..., [1, 0, 2]]),
    "rotated": (encode(RGB.rotate(90, expand=True), exif=oriented(6)), RGB),
    "mpo": (encode(RGB, "MPO", save_all=True, append_images=[BLACK]), RGB),
    "grey": (encode(GREY), GREY.convert("RGB")),
    "cmyk": (encode(RGB.convert("CMYK")), RGB),
    "png": (encode(RGB, "PNG"), RGB),
    "palette": (encode(RGB.quantize(), "PNG"), RGB),
    "one bit": (encode(WHITE.convert("1"), "PNG"), WHITE),
    "opaque alpha": (encode(RGB.convert("RGBA"), "PNG"), RGB),
    "clear alpha": (encode(CLEAR, "PNG"), WHITE),
    "clear grey": (encode(CLEAR.convert("LA"), "PNG"), WHITE),
    "clear colour": (encode(BLACK, "PNG", transparency=(0, 0, 0)), WHITE),
    "clear gif": (encode(CLEAR, "GIF"), WHITE),
    "16-bit png": (encode(Image.fromarray(DEEP), "PNG"), GREY.convert("RGB")),
    "big-endian tiff": (encode(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY.convert("RGB")),
    "32-bit tiff": (encode(Image.fromarray(DEEP.astype(np.int32)), "TIFF"), GREY.convert("RGB")),
    "float tiff": (encode(Image.fromarray(DEEP.astype(np.float32) / 65535), "TIFF"), GREY.convert("RGB")),
    "animated gif": (encode(RGB, "GIF", save_all=True, append_images=[BLACK]), RGB),
    "animated webp": (encode(RGB, "WEBP", save_all=True, append_images=[BLACK], lossless=True), RGB),
    "webp": (encode(RGB, "WEBP", quality=95), RGB),
    "bmp": (encode(RGB, "BMP"), RGB),
    "tiff": (encode(RGB, "TIFF"), RGB),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("short_side", [0, 32])
def test_every_kind_becomes_an_rgb_jpeg_in_the_right_colours(kind, short_side):
    content, expected = KINDS[kind]
    prepared = prepare_image(content, short_side)
    image = Image.open(io.BytesIO(prepared.content))
    assert (image.format, image.mode, dict(image.getexif())) == ("JPEG", "RGB", {})
    assert image.size == (prepared.width, prepared.height) == ((48, 32) if short_side else (96, 64))
    assert prepared.shrunk == bool(short_side)
    assert distance(image, Image.fromarray(np.asarray(expected)).resize(image.size, Image.Resampling.BOX)) < 5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("short_side", [0, 32])
def test_all_eight_orientations_come_out_upright(format, short_side):
    for orientation in range(1, 9):
        content = encode(RGB, format, exif=oriented(orientation))
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        prepared = prepare_image(content, short_side, jpeg_only=False)
        size = (expected.width // 2, expected.height // 2) if short_side else expected.size
        assert (prepared.width, prepared.height) == size
        assert distance(shown(prepared.content), expected.resize(size, Image.Resampling.BOX)) < 6


@pytest.mark.parametrize("kind", ["jpeg", "progressive", "restart markers"])
def test_a_clean_jpeg_is_kept_byte_for_byte(kind):
    assert prepare_image(KINDS[kind][0], 64) == (KINDS[kind][0], 96, 64, False, False)


def test_a_huge_photograph_is_shrunk():
    prepared = prepare_image(encode(quadrants((8001, 1203))), 100)
    assert (prepared.width, prepared.height) == (665, 100)
    assert distance(shown(prepared.content), quadrants((665, 100))) < 3


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_cut_jpeg_is_never_taken_for_one_without_its_end(options):
    whole = encode(Image.fromarray(pixels(0, size=(32, 32))), **options)
    assert distance(shown(prepare_image(whole[:-2], 0).content), shown(whole)) == 0
    for length in range(whole.index(b"\xff\xda"), len(whole) - 3):
        with pytest.raises(UnusableImage):
            prepare_image(whole[:length], 0)


def test_a_huge_drawing_is_shrunk_in_strips():
    prepared = prepare_image(encode(RGB.quantize().resize((5001, 3403)), "BMP"), 100)
    assert distance(shown(prepared.content), quadrants((147, 100))) < 3


def png_claiming(width, height):
    content = encode(RGB, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("short_side", [0, 32])
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"notes", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(RGB)[:-60], "truncated"),
        (encode(RGB, progressive=True)[:-60], "truncated"),
        (encode(RGB, "PNG")[:120], "truncated"),
        (png_claiming(13_000, 13_000), "limit of 150,000,000 pixels"),
        (png_claiming(90_000, 90_000), "limit of 150,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_bytes_give_their_reason(content, reason, short_side):
    with pytest.raises(UnusableImage, match=reason):
        prepare_image(content, short_side)


def decode_with_torchcodec(contents):
    decode = library("torchcodec.decoders").decode_image
    return [decode(content).permute(1, 2, 0).numpy() for content in contents]


def decode_with_dali(contents):
    dali = library("nvidia.dali")
    batch = [np.frombuffer(content, np.uint8) for content in contents]
    with dali.Pipeline(len(batch), 1, device_id=None, prefetch_queue_depth=1) as pipeline:
        pipeline.set_outputs(dali.fn.decoders.image(dali.fn.external_source(lambda: batch)))
    return [np.array(image) for image in pipeline.run()[0]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decode", [decode_with_torchcodec, decode_with_dali])
def test_both_decoders_show_what_pillow_does(decode):
    prepared = [
        prepare_image(content, 0, jpeg_only=only) for content, _ in KINDS.values() for only in (True, False)
    ]
    for image, decoded in zip(prepared, decode([image.content for image in prepared]), strict=True):
        assert decoded.shape == (image.height, image.width, 3)
        assert distance(decoded, shown(image.content)) < 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decode", [decode_with_torchcodec, decode_with_dali])
def test_damaged_files_that_are_accepted_decode_everywhere(decode):
    random = np.random.default_rng(0)
    accepted = []
    for kind in ("jpeg", "progressive", "png", "webp"):
        for _ in range(150):
            content = bytearray(KINDS[kind][0])
            content[random.integers(len(content))] = random.choice([0, 255, random.integers(256)])
            try:
                accepted.append(prepare_image(bytes(content), 0, jpeg_only=False))
            except UnusableImage:
                continue
    assert len(accepted) > 100
    shapes = [decoded.shape for decoded in decode([image.content for image in accepted])]
    assert shapes == [(image.height, image.width, 3) for image in accepted]
