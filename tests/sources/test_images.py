"""Images of any sample format keep their contrast, and faults in metadata lose no photo."""

import io
import shutil
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import samples
from pcs_dask import load_model, open_store
from pcs_dask.sources.images.decoding import UnreadableError, decode_image, restore_version_1
from pcs_dask.sources.listing import is_image

RAMP = np.arange(256).reshape(16, 16)
PHOTO = samples.image("stripes", 0)


def encode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def encode_heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def decode_pixels(data):
    return np.asarray(decode_image(data)).astype(int)


def insert_jpeg_segment(data, marker, body):
    return data[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body + data[2:]


def insert_png_chunk(data, chunk_type, body, crc_error=0):
    crc = zlib.crc32(chunk_type + body) ^ crc_error
    return data[:33] + struct.pack(">I4s", len(body), chunk_type) + body + crc.to_bytes(4) + data[33:]


def make_rotated_exif(tag, value_type, count, value):
    """Orientation 6, and one other tag of any type."""
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", tag, value_type, count, value)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4) + struct.pack("<ii", -72, 1)


def test_every_format_gives_the_same_pixels():
    grey = PHOTO.convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    files = [encode_image(grey, name, lossless=True) for name in ("PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM")]
    files += [encode_image(deep, name) for name in ("PNG", "TIFF", "PPM")]
    files += [encode_image(grey.convert(mode), "TIFF") for mode in ("CMYK", "RGBA", "P", "F")]
    files += [
        encode_image(i.rotate(90, expand=True), name, exif=exif) for i in (grey, deep) for name in ("PNG", "TIFF")
    ]
    files.append(encode_tiff(65535 - np.asarray(deep), photometric="miniswhite"))
    for data in files:
        assert_array_equal(decode_image(data).convert("L"), grey)


def test_transparent_parts_are_white():
    assert decode_pixels(encode_image(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG")).min() == 255
    pixels = np.dstack([RAMP * 16] * 3 + [(RAMP > 9) * 65535]).astype(np.uint16)
    for data in (imagecodecs.png_encode(pixels), encode_tiff(pixels, photometric="rgb", extrasamples=[2])):
        assert_array_equal(decode_pixels(data)[..., 0], np.where(RAMP > 9, RAMP, 255))


def test_large_photos_shrink_while_decoding_and_huge_ones_are_refused():
    assert decode_image(encode_image(Image.new("RGB", (4000, 3000)), "JPEG")).size == (1000, 750)
    tiff = encode_tiff(np.zeros((777, 777, 3), np.float32), photometric="rgb", compression="zlib", rowsperstrip=777)
    for data in (
        b"P5 13000 13000 255 ",
        *(tiff.replace((777).to_bytes(4, "little"), side.to_bytes(4, "little")) for side in (12_000, 10**6)),
    ):
        with pytest.raises(UnreadableError, match="limit"):
            decode_image(data)


def test_hidden_and_system_files_are_not_images():
    names = ["a/B.JPG", "фото.webp", "._a.jpg", ".git/a.png", "__MACOSX/a.jpg", "Thumbs.db"]
    assert list(filter(is_image, names)) == names[:2]


def test_the_grey_levels_of_dim_16_bit_frames_survive():
    for values, expected in [(RAMP * 120 // 255,) * 2, (RAMP * 4, RAMP), (RAMP * 16, RAMP), (RAMP * 257, RAMP)]:
        for image_format in ("TIFF", "PNG", "PPM"):
            data = encode_image(Image.fromarray(values.astype(np.uint16)), image_format)
            assert_array_equal(decode_pixels(data), expected)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("u2", 1, 30_000),
        (">u2", 16, 0),
        ("i1", 1, -128),
        ("i2", 12, -1024),
        ("i4", 1000, -(10**6)),
        ("u4", 2**24, 0),
        ("f2", 1 / 255, 0),
        ("f4", 4, 0),
        ("f4", 1e-6, 0),
        ("f4", 1 / 128, -1),
        ("f8", 1e-3, 273),
    ],
)
def test_any_sample_format_keeps_its_contrast(dtype, scale, offset):
    values = (RAMP * scale + offset).astype(dtype)
    assert_allclose(decode_pixels(encode_tiff(values, compression="lzw")), RAMP, atol=1)
    colours, expected = (np.dstack([array, array.T, array[::-1]]) for array in (values, RAMP))
    files = [encode_tiff(colours, photometric="rgb", compression="zlib", predictor=True)]
    files.append(encode_tiff(np.moveaxis(colours, 2, 0), photometric="rgb", planarconfig="separate"))
    if dtype.endswith("u2"):
        files += [imagecodecs.png_encode(colours.astype("u2")), b"P6 16 16 65535\n" + colours.astype(">u2").tobytes()]
    for data in files:
        assert_allclose(decode_pixels(data), expected, atol=1)


@pytest.mark.parametrize(
    ("dtype", "outlier"), [("u2", 65535), ("i2", -9999), ("f4", np.nan), ("f4", -3.4e38), ("f4", np.inf)]
)
def test_hot_pixels_and_missing_samples_do_not_flatten_an_image(dtype, outlier):
    values = np.vstack([RAMP + 300, np.full((4, 16), outlier)]).astype(dtype)
    assert_allclose(decode_pixels(encode_tiff(values))[:16], RAMP, atol=2)


@pytest.mark.parametrize(
    "tag", [(282, 2, 3, 0x3237), (282, 10, 1, 38), (296, 2, 2, 0x41), (271, 5, 1, 38), (34665, 2, 1, 0)]
)
def test_a_mistyped_exif_tag_loses_neither_the_photo_nor_its_rotation(tag):
    data = encode_image(PHOTO, "JPEG")
    expected = np.rot90(decode_pixels(data), -1)
    assert_array_equal(decode_pixels(insert_jpeg_segment(data, 0xE1, make_rotated_exif(*tag))), expected)


def test_corrupt_or_large_metadata_loses_no_photo():
    jpeg, png, large = encode_image(PHOTO, "JPEG"), encode_image(PHOTO, "PNG"), zlib.compress(bytes(2**23))
    for marker, body in [
        (0xE1, b"Exif\0\0"),
        (0xE1, b"Exif\0\0Exif\0\0II"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0x"),
    ]:
        assert_array_equal(decode_pixels(insert_jpeg_segment(jpeg, marker, body)), decode_pixels(jpeg))
    for chunk in [(b"zTXt", b"a\0\0" + large), (b"iCCP", b"a\0\0" + large), (b"tEXt", b"a\0b", 1), (b"eXIf", b"x")]:
        assert_array_equal(decode_pixels(insert_png_chunk(png, *chunk)), PHOTO)
    assert_array_equal(decode_pixels(png[:-12]), PHOTO)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_needs_no_end_marker_but_all_its_pixels(options):
    data = encode_image(PHOTO, "JPEG", **options)
    for trailer in (b"", b"\xff", b"\0\0Image_UTC_Data1700000000SEFT"):
        assert_array_equal(decode_pixels(data[:-2] + trailer), decode_pixels(data))
    for share in (0.6, 0.9):
        with pytest.raises(UnreadableError):
            decode_image(data[: int(share * len(data))])


def test_photos_from_phones_and_browsers_are_read(cli):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = PHOTO.rotate(90, expand=True)
    Path("photos").mkdir()
    for name, data in {
        "a.png": encode_image(PHOTO, "PNG"),
        "b.jfif": encode_image(PHOTO, "JPEG", quality=95),
        "c.avif": encode_image(rotated, "AVIF", quality=95, exif=exif),
        "d.HEIC": encode_heic(rotated, exif=exif.tobytes()),
        "heic.jpg": encode_heic(PHOTO),
    }.items():
        Path("photos", name).write_bytes(data)
    assert cli("extract", "photos", "f.zarr", "--features", "pixels")["rows"] == 5
    vectors = open_store("f.zarr").vectors.compute()
    assert np.abs(vectors - vectors[0]).mean(axis=1).max() < 0.01


def test_without_its_extra_heic_is_named_in_a_warning(cli, photos, monkeypatch):
    monkeypatch.setattr("pcs_dask.sources.listing.LISTED_EXTENSIONS", {".png"})
    (photos / "phone.heic").touch()
    assert cli("extract", photos, "f.zarr", "--features", "pixels")["skipped"] == 0
    assert "phone.heic (HEIC needs the extra `heic`)" in cli.err


def test_a_version_1_model_keeps_its_decoding(cli):
    """Version 1 divided 16-bit samples by 257, so it saw a 12-bit frame as a dark 8-bit one."""
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/out", "old")
    frame = np.asarray(PHOTO.convert("L")).astype(np.uint16) * 16
    Path("frames").mkdir()
    Image.fromarray(frame).save("frames/a.tif")
    Image.fromarray(np.rint(frame / 257).astype(np.uint8)).save("frames/b.png")
    PHOTO.convert("L").save("frames/c.png")
    cli("extract", "frames", "old.zarr", "--like", "old/features.zarr")
    cli("extract", "frames", "new.zarr", "--features", "pixels")
    old, new = (open_store(name).vectors.compute() for name in ("old.zarr", "new.zarr"))
    assert_array_equal(old[0], old[1])
    assert_array_equal(new[0], new[2])
    assert not np.array_equal(old[0], old[2])
    assert cli("verify", "old.zarr")["rows_recomputed"] == 3
    scores = load_model("old/model").decision_function([frame, "frames/a.tif", "frames/b.png"])
    assert_allclose(scores, scores[[2, 2, 2]], atol=1e-5)


@settings(max_examples=150)
@given(
    index=st.integers(0, 4),
    edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3),
    length=st.integers(0, 3000),
)
def test_a_corrupt_file_gives_an_image_or_a_reason(index, edits, length):
    colours = np.dstack([RAMP * 16] * 3)
    encoders = [
        lambda: encode_tiff(colours.astype("f4"), photometric="rgb", compression="lzw"),
        lambda: encode_tiff(RAMP.astype("i2")),
        lambda: imagecodecs.png_encode(colours.astype("u2")),
        lambda: encode_image(PHOTO, "JPEG", progressive=True),
        lambda: encode_image(PHOTO.resize((16, 16)), "AVIF", speed=10, max_threads=1),
    ]
    data = bytearray(encoders[index]())
    for offset, value in edits:
        data[offset % len(data)] = value
    try:
        image = decode_image(bytes(data[:length]))
    except UnreadableError:
        assert edits or length < len(data)
    else:
        assert {image.mode, restore_version_1([image])[0].mode} <= {"L", "RGB"}
