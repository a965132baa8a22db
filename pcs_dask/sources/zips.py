"""Members of zip files, read by their offsets so that no worker has to parse the directory again."""

import io
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from pcs_dask.errors import InputError
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.text import KIB, MIB, format_size

MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 * MIB
"""An archive may always unpack to this much, whatever its own size."""

METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
ENCRYPTED, UTF8_NAME = 0x1, 0x800
LOCAL_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the name and the extra field, which lie between it and the data."""


class Member(NamedTuple):
    offset: int
    size: int
    packed_size: int = 0
    method: int = zipfile.ZIP_STORED
    crc: int = 0


def list_zip(file: File) -> dict[str, Member]:
    """Return the regular files by name."""
    with translate_read_errors(file.location), file.open() as stream, zipfile.ZipFile(stream) as archive:
        infos = [info for info in archive.infolist() if not (info.is_dir() or stat.S_ISLNK(info.external_attr >> 16))]
    for info in infos:
        if info.flag_bits & ENCRYPTED or info.compress_type not in METHODS:
            how = "a password" if info.flag_bits & ENCRYPTED else f"zip method {info.compress_type}, such as Deflate64"
            raise InputError(f"{file.location} was packed with {how}. Unpack it first.")
    return {
        _decode_name(info): Member(info.header_offset, info.file_size, info.compress_size, info.compress_type, info.CRC)
        for info in infos
    }


def validate_expansion(file: File, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.entry.size):
        raise InputError(
            f"{file.location} has {format_size(file.entry.size)} and unpacks to {format_size(unpacked_bytes)} or more; "
            f"the limit is {MAX_EXPANSION} times its size. If you trust it, unpack it first."
        )


def read_data_offset(stream: Any, member: Member) -> int:
    stream.seek(member.offset)
    return member.offset + LOCAL_HEADER.size + int(sum(LOCAL_HEADER.unpack(stream.read(LOCAL_HEADER.size))))


@contextmanager
def open_member(file: File, member: Member) -> Iterator[Any]:
    with file.open() as stream:
        stream.seek(read_data_offset(stream, member))
        yield _open_decoder(stream, member)


def read_packed(stream: Any, member: Member) -> bytes:
    stream.seek(read_data_offset(stream, member))
    return bytes(stream.read(member.packed_size))


def decompress_member(packed: bytes, member: Member) -> bytes:
    """zipfile cuts bzip2 and LZMA to the stated size only after decoding all that it has read, however much that is."""
    if member.method == zipfile.ZIP_BZIP2:
        import bz2

        return bz2.BZ2File(io.BytesIO(packed)).read(member.size)
    step = 4 * KIB if member.method == zipfile.ZIP_LZMA else member.size
    return b"".join(iter(partial(_open_decoder(io.BytesIO(packed), member).read, step), b""))


def _open_decoder(stream: Any, member: Member) -> zipfile.ZipExtFile:
    info = zipfile.ZipInfo()
    _, info.file_size, info.compress_size, info.compress_type, info.CRC = member
    return zipfile.ZipExtFile(stream, "r", info)


def _decode_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so, and some Windows tools write backslashes."""
    name = info.filename
    if not (name.isascii() or info.flag_bits & UTF8_NAME):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
