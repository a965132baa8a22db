"""From an image file's bytes to 8-bit pixels in display orientation."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

from pcs_dask.arrays import Array, Floats
from pcs_dask.sources.images.levels import scale_to_uint8
from pcs_dask.sources.images.repair import (
    JPEG_END,
    JPEG_SIGNATURE,
    PNG_SIGNATURE,
    split_jpeg_metadata,
    split_png_metadata,
)

DECODING_VERSION = 2
"""Stored with each new feature step. Version 1 divided 16-bit samples by 257, whatever their range."""

HEIF_EXTENSIONS = {".heic", ".heif", ".hif"}
EXTENSIONS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".png", ".tif", ".tiff", ".webp", ".avif"),
    *(".bmp", ".gif", ".pgm", ".ppm", ".pnm", *HEIF_EXTENSIONS),
}
HAS_HEIF_DECODER = find_spec("pillow_heif") is not None
HEIF_ADVICE = "HEIC needs the extra `heic`"
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
MAX_PIXELS = 150_000_000
MAX_SAMPLE_BYTES = 4 * MAX_PIXELS
DECODED_SIDE = 640
"""Large photos are shrunk by a whole factor while decoding, as long as both sides stay at least this."""

BITS_PER_SAMPLE_TAG, PHOTOMETRIC_TAG, ORIENTATION_TAG, SAMPLE_FORMAT_TAG = 258, 262, 274, 339
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
TRANSPOSE_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
VERSION_1_KEY = "pcs_dask_decode_version_1"
"""In the `info` of an image that version 1 decoded differently: a function that decodes it that way."""
SCAN_PADDING = bytes(range(0x41, 0xC1))

type DecodedImage = Image.Image


class UnreadableError(Exception):
    """The bytes are not an image that can be used."""


def decode_image(data: bytes) -> DecodedImage:
    """Return a grey or RGB image."""
    with _translate_errors():
        try:
            return _decode_file(data)
        except (MemoryError, UnreadableError):
            raise
        except Exception:
            if data.startswith(TIFF_SIGNATURES):  # Pillow lacks some sample formats, such as RGB floats.
                return _decode_tiff(data)
            if data.startswith(JPEG_SIGNATURE):
                return _decode_repaired_jpeg(*split_jpeg_metadata(data))
            if data.startswith(PNG_SIGNATURE):
                return _decode_file(*split_png_metadata(data))
            raise


def convert_image(image: Image.Image) -> DecodedImage:
    """Bring an image of any mode to 8-bit grey or RGB."""
    if not _is_deep_grey(image):
        return _convert_8_bit(image)
    return _with_version_1(_convert_samples(np.asarray(image)), partial(_convert_version_1, image))


def convert_array(pixels: Array) -> DecodedImage:
    """Take shape (height, width[, channels]). Other types than uint8 are scaled as the samples of a file are."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise UnreadableError(f"an image has shape (height, width) or (height, width, 3), not {pixels.shape}")
    if pixels.dtype == np.uint8:
        return _convert_8_bit(Image.fromarray(pixels))
    if pixels.dtype.kind not in "biuf" or not np.isfinite(pixels).all():
        raise UnreadableError("pixel values must be finite real numbers")
    samples = pixels.astype(np.float32) if pixels.dtype.kind == "b" else pixels
    return _with_version_1(_convert_samples(samples), partial(_convert_array_version_1, pixels))


def restore_version_1(images: list[DecodedImage]) -> list[DecodedImage]:
    """Return the images as version 1 decoded them. One that it could not decode stays as it is."""
    restored = list(images)
    for index, image in enumerate(images):
        if decode := image.info.get(VERSION_1_KEY):
            with suppress(UnreadableError), _translate_errors():
                restored[index] = decode()
    return restored


def shrink_image(image: DecodedImage, max_height: int, max_width: int) -> DecodedImage:
    """Scale down, never up, to fit the box."""
    scale = min(max_height / image.height, max_width / image.width)
    if scale >= 1:
        return image
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.BICUBIC)


def get_unit_values(image: DecodedImage, mode: str) -> Floats:
    """Return the pixels in [0, 1], for mode "L" (grey) or "RGB"."""
    return np.asarray(image.convert(mode), np.float32) / np.float32(255)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UnreadableError("not an image, or of an unknown format") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many types on corrupt files; no I/O happens here.
        raise UnreadableError(str(error).strip() or type(error).__name__) from None


def _decode_file(data: bytes, exif: bytes = b"") -> DecodedImage:
    """`exif` replaces the file's own EXIF data."""
    image = _open_image(data)
    if exif:
        image.info["exif"] = exif
    if image.format == "TIFF" and _has_deep_samples(image.tag_v2):
        decoded = _decode_tiff(data)
    elif (samples := _read_16_bit_colour(image, data)) is not None:
        decoded = _convert_samples(samples, _get_orientation(image))
    else:
        return convert_image(_load_image(image))
    return _with_version_1(decoded, partial(_decode_version_1, data))


def _open_image(data: bytes) -> Any:
    is_iso_media = data[4:8] == b"ftyp"
    if is_iso_media and data[8:12] in HEIF_BRANDS and b"avif" not in data[: int.from_bytes(data[:4])]:
        if not HAS_HEIF_DECODER:
            raise UnreadableError(HEIF_ADVICE)
        from pillow_heif import HeifImageFile  # Its wheels contain GPL code, so it is optional.

        image: Image.Image = HeifImageFile(io.BytesIO(data))
    else:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=("AVIF",) if is_iso_media else FORMATS)
    _validate_size(*image.size)
    return image


def _validate_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableError(f"{width} x {height} pixels; the limit is {MAX_PIXELS:,}")


def _load_image(image: Image.Image) -> Image.Image:
    image.draft(None, (DECODED_SIDE, DECODED_SIDE))
    image.load()
    return _apply_orientation(image, _get_orientation(image))


def _get_orientation(image: Image.Image) -> object:
    """`ImageOps.exif_transpose` also serialises all the other tags, which fails if one has the wrong type."""
    with suppress(Exception):  # Corrupt EXIF data says nothing about the pixels.
        return image.getexif().get(ORIENTATION_TAG)
    return None


def _apply_orientation(image: Image.Image, orientation: Any) -> Image.Image:
    method = TRANSPOSE_OF_ORIENTATION.get(orientation)
    return image if method is None else image.transpose(method)


def _decode_repaired_jpeg(data: bytes, exif: bytes) -> DecodedImage:
    """libjpeg fills a truncated scan with grey. A scan is complete if bytes that are added to it change no pixel."""
    data = data.rstrip(b"\xff")  # Half of an end marker.
    image, padded = (_decode_file(data + padding + JPEG_END, exif) for padding in (b"", SCAN_PADDING))
    if image.tobytes() != padded.tobytes():
        raise UnreadableError("image file is truncated")
    return image


def _has_deep_samples(tags: Any) -> bool:
    is_deep = max(tags.get(BITS_PER_SAMPLE_TAG, (1,))) > 8 or max(tags.get(SAMPLE_FORMAT_TAG, (1,))) > 1
    return is_deep and tags.get(PHOTOMETRIC_TAG, BLACK_IS_ZERO) in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB)


def _decode_tiff(data: bytes) -> DecodedImage:
    """Decode the first page. Of more than three bands without alpha, the first three are taken."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        _validate_size(page.imagewidth, page.imagelength)
        if page.dtype is None or page.dtype.kind not in "uif" or page.photometric > RGB:
            raise UnreadableError("a corrupt TIFF, or one with an unsupported sample format or colour space")
        if (size := max(page.size, int(np.prod(page.chunks, dtype=object))) * page.dtype.itemsize) > MAX_SAMPLE_BYTES:
            raise UnreadableError(f"{size:,} bytes of samples; the limit is {MAX_SAMPLE_BYTES:,}")
        ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)]
        if len(ends) < np.prod(page.chunked) or max(ends) > len(data):
            raise UnreadableError("image file is truncated")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # Shape (planes, height, width, samples).
        bands = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        band_count = bands.shape[2] if any(page.extrasamples) and bands.shape[2] in (2, 4) else 0
        samples = bands[..., : band_count or (3 if bands.shape[2] > 2 else 1)]
        return _convert_samples(samples, page.tags.valueof(ORIENTATION_TAG), page.photometric == WHITE_IS_ZERO)


def _read_16_bit_colour(image: Any, data: bytes) -> Array | None:
    """Pillow would keep only the high byte of these samples."""
    if image.format == "PNG" and data[24] == 16 and not _is_deep_grey(image):
        from imagecodecs import png_decode

        return png_decode(split_png_metadata(data)[0])
    if data.startswith(b"P6") and (tile := image.tile[0]).codec_name == "ppm" and tile.args[-1] > 255:
        shape = image.height, image.width, 3
        return np.frombuffer(data, ">u2", np.prod(shape), tile.offset).reshape(shape)
    return None


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _convert_samples(samples: Array, orientation: object = None, is_inverted: bool = False) -> DecodedImage:
    """The last of two or four channels is alpha."""
    samples = np.atleast_3d(samples)
    colour_count = 3 if samples.shape[2] > 2 else 1
    colours, alpha = samples[..., :colour_count], samples[..., colour_count:]
    pixels = colours if samples.dtype == np.uint8 else scale_to_uint8(colours)
    pixels = 255 - pixels if is_inverted else pixels
    if alpha.size:
        opaque = max(np.nanmax(alpha), 1 if samples.dtype.kind == "f" else 255)
        pixels = np.dstack([pixels, np.rint(np.nan_to_num(alpha / opaque).clip(0, 1) * 255).astype(np.uint8)])
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else np.ascontiguousarray(pixels))
    return _convert_8_bit(_apply_orientation(image, orientation))


def _convert_8_bit(image: Image.Image) -> DecodedImage:
    """Transparent parts become white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    factor = min(image.size) // DECODED_SIDE
    return image.reduce(factor) if factor > 1 else image


def _with_version_1(image: DecodedImage, decode: Callable[[], DecodedImage]) -> DecodedImage:
    image.info[VERSION_1_KEY] = decode
    return image


def _decode_version_1(data: bytes) -> DecodedImage:
    return _convert_version_1(_load_image(_open_image(data)))


def _convert_version_1(image: Image.Image) -> DecodedImage:
    if not _is_deep_grey(image):
        return _convert_8_bit(image)
    samples = np.asarray(image)
    return _convert_array_version_1(samples if image.mode == "F" else samples.clip(0, 65535).astype(np.uint16))


def _convert_array_version_1(pixels: Array) -> DecodedImage:
    scale = 1 / 257 if pixels.dtype == np.uint16 else 255 if pixels.dtype.kind in "fb" and pixels.max() <= 1 else 1
    pixels = np.rint(pixels.astype(np.float32) * scale)
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise UnreadableError("pixel values must be finite and lie in [0, 1] or [0, 255]")
    return _convert_8_bit(Image.fromarray(pixels.astype(np.uint8)))
