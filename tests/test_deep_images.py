import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.miniatures import encode, picture, stored, write
from winnow.data_pipelines.images import prepare_image
from winnow.data_pipelines.packing.pack import pack

RAMP = np.linspace(0, 1, 40 * 48).reshape(40, 48)


def png_16_bit_colour(values):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([values] * 3))
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def ppm_16_bit(values):
    return b"P6 %d %d 65535\n" % values.shape[::-1] + np.dstack([values] * 3).astype(">u2").tobytes()


def as_type(kind, format="TIFF"):
    return lambda values: encode(Image.fromarray(values.astype(kind)), format)


def brightness(dataset):
    return {
        key: np.asarray(Image.open(io.BytesIO(image)).convert("L"))
        for key, (_, image) in stored(dataset).items()
    }


@pytest.mark.parametrize(
    ("black", "white", "save"),
    [
        (0, 1023, as_type(np.uint16, "PNG")),
        (2000, 2900, as_type(np.uint16)),
        (-1024, 3000, as_type(np.int32)),
        (-0.003, 0.002, as_type(np.float32)),
        (0, 4095, png_16_bit_colour),
        (0, 4095, ppm_16_bit),
    ],
)
def test_one_scale_spans_the_set_and_keeps_dim_images_dim(tmp_path, black, white, save):
    for number in range(6):
        values = black + (white - black) * RAMP / (1 + number % 2)
        values[0, number] = 30000  # a hot pixel
        write(tmp_path / f"in/{('bright', 'dim')[number % 2]}/{number}", save(values))
    write(tmp_path / "in/dim/saturated", save(np.full_like(RAMP, 60000)))
    plain = write(tmp_path / "in/dim/plain", picture(0)).read_bytes()
    dataset = pack(tmp_path / "in", tmp_path / "out", workers=3)
    shown = brightness(dataset)
    assert np.abs(shown["bright/0"] - 255 * RAMP).mean() < 2
    assert np.abs(shown["dim/1"] - 127.5 * RAMP).mean() < 2
    assert stored(dataset)["dim/plain"][1] == plain
    assert dataset.manifest.pixel_scale == pytest.approx((black, white), abs=(white - black) / 100)
    assert dataset.manifest.format_version == 2


def test_missing_values_and_test_images_do_not_set_the_scale(tmp_path):
    values = RAMP * 40
    values[:5], values[5:10] = np.nan, np.finfo(np.float32).min
    for key, factor in {"train/a/0": 1, "train/b/1": 1, "test/a/2": 2}.items():
        write(tmp_path / "in" / key, as_type(np.float32)(np.where(values > 0, values * factor, values)))
    assert pack(tmp_path / "in", tmp_path / "out").manifest.pixel_scale == pytest.approx((10, 40), abs=0.1)


@pytest.mark.parametrize("white", [255, 4095, 65535])
@pytest.mark.parametrize("kind", [b"P3", b"P6"])
def test_a_ppm_keeps_its_colours(kind, white):
    values = np.full((8, 9, 3), (white, white // 2, 0))
    binary = values.astype(">u2" if white > 255 else "u1").tobytes()
    pixels = binary if kind == b"P6" else " ".join(map(str, values.flat)).encode()
    image = prepare_image(b"%b\n# a comment\n9 8\n%d\n%b" % (kind, white, pixels), 0)
    assert image.is_deep == (white > 255)
    assert Image.open(io.BytesIO(image.content)).getpixel((4, 4)) == pytest.approx((255, 127, 0), abs=3)
