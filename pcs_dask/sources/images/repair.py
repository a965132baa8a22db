"""Removing the faults of a JPEG or PNG file that do not affect its pixels."""

import struct
import zlib

JPEG_SIGNATURE, JPEG_END, PNG_SIGNATURE = b"\xff\xd8\xff", b"\xff\xd9", b"\x89PNG\r\n\x1a\n"
START_OF_SCAN = 0xDA
JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF, 0xFE}
"""APP1 to APP13, APP15 and comments. APP0 and APP14 determine the colour space."""
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
PNG_END = b"\0\0\0\0IEND" + zlib.crc32(b"IEND").to_bytes(4)


def split_jpeg_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Return the file without its metadata segments, and its EXIF data."""
    kept, exif, offset = [data[:2]], b"", 2
    while offset + 4 <= len(data) and data[offset] == 0xFF and (marker := data[offset + 1]) != START_OF_SCAN:
        size = 1 if marker == 0xFF else 2 + int.from_bytes(data[offset + 2 : offset + 4])
        segment, offset = data[offset : offset + size], offset + size
        if marker not in JPEG_METADATA_MARKERS:
            kept.append(segment)
        elif segment.startswith(b"Exif\0\0", 4):
            exif = exif or segment[4:]
    return b"".join([*kept, data[offset:]]), exif


def split_png_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Return the file with only the chunks that determine its pixels, and its EXIF data."""
    kept, exif, offset = [PNG_SIGNATURE], b"", len(PNG_SIGNATURE)
    while offset + 8 <= len(data):
        size, chunk_type = struct.unpack_from(">I4s", data, offset)
        chunk, offset = data[offset : offset + size + 12], offset + size + 12
        if chunk_type == b"IEND":
            break
        if chunk_type in PNG_PIXEL_CHUNKS:
            kept.append(chunk)
        elif chunk_type == b"eXIf":
            exif = chunk[8:-4]
    return b"".join([*kept, PNG_END]), exif
