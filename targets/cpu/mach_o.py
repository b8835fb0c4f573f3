"""Names and signs a macOS library. An ad-hoc signature is only the hashes of its pages, so it needs no key."""

import hashlib
import struct
from collections.abc import Iterator

from ilc.targets.cpu.hosts import INSTALL_NAME

_SEGMENT, _SIGNATURE = 0x19, 0x1D  # LC_SEGMENT_64 and LC_CODE_SIGNATURE
_HEADER_BYTES = 32
_X86_PAGE, _ARM_PAGE = 2**12, 2**14
# CS_SuperBlob with one entry, and then CS_CodeDirectory, as in XNU's cs_blobs.h.
_BLOB, _DIRECTORY = struct.Struct(">5I"), struct.Struct(">9I4B4I4Q")
_AD_HOC_BY_LINKER = 0x20002


def with_install_name(library: bytes, name: str) -> bytes:
    """A program looks for a library by this name. It lies in the first page, whose hash is brought up to date."""
    start, field = library.index(b"@rpath/"), f"@rpath/{name}".encode().ljust(len(INSTALL_NAME), b"\0")
    renamed = library[:start] + field + library[start + len(field) :]
    for page in (_X86_PAGE, _ARM_PAGE):
        old, new = (hashlib.sha256(each[:page]).digest() for each in (library, renamed))
        renamed = renamed.replace(old, new)
    return renamed


def signed(library: bytes, identifier: str) -> bytes:
    """The linker signs only for arm64. It leaves room after its load commands for one more."""
    commands = list(_commands(library))
    if any(kind == _SIGNATURE for kind, _ in commands):
        return library
    segments = {library[at + 8 : at + 24].rstrip(b"\0"): at + 24 for kind, at in commands if kind == _SEGMENT}
    image, name = bytearray(library + bytes(-len(library) % 16)), identifier.encode() + b"\0"
    pages, hashes_at = range(0, len(image), _X86_PAGE), _DIRECTORY.size + len(name)
    size = _BLOB.size + hashes_at + 32 * len(pages)

    count, length = struct.unpack_from("<2I", image, 16)
    struct.pack_into("<2I", image, 16, count + 1, length + 16)
    struct.pack_into("<4I", image, _HEADER_BYTES + length, _SIGNATURE, 16, len(image), size)
    address, _, offset = struct.unpack_from("<3Q", image, segments[b"__LINKEDIT"])
    grown = len(image) + size - offset
    struct.pack_into("<4Q", image, segments[b"__LINKEDIT"], address, grown + -grown % _X86_PAGE, offset, grown)

    text = struct.unpack_from("<4Q", image, segments[b"__TEXT"])[2:]
    directory = _DIRECTORY.pack(
        *(0xFADE0C02, size - _BLOB.size, 0x20400, _AD_HOC_BY_LINKER, hashes_at, _DIRECTORY.size, 0, len(pages)),
        *(len(image), 32, 2, 0, _X86_PAGE.bit_length() - 1),  # what is signed, in SHA-256 hashes of such pages
        *(0, 0, 0, 0, 0, *text, 0),
    )
    hashes = b"".join(hashlib.sha256(image[at : at + _X86_PAGE]).digest() for at in pages)
    return bytes(image) + _BLOB.pack(0xFADE0CC0, size, 1, 0, _BLOB.size) + directory + name + hashes


def _commands(library: bytes) -> Iterator[tuple[int, int]]:
    """The kind and the offset of each load command."""
    at = _HEADER_BYTES
    for _ in range(struct.unpack_from("<I", library, 16)[0]):
        kind, size = struct.unpack_from("<2I", library, at)
        yield kind, at
        at += size
