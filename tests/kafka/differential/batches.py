"""Record batches in Kafka's v2 layout, built so that any field can be wrong."""

import gzip
import struct
import zlib
from collections.abc import Sequence

TIME = 1_700_000_000_000
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
TRANSACTIONAL = 0x10
CONTROL = 0x20

_FRONT = struct.Struct(">qiibI")
_CHECKED = struct.Struct(">hiqqqhii")


def record(index: int, value: bytes | None, *, key: bytes | None = None, delay: int = 0) -> bytes:
    body = b"\0" + _varint(delay) + _varint(index) + _sized(key) + _sized(value) + _varint(0)
    return _sized(body)


def batch(
    records: int | Sequence[bytes] = 1,
    *,
    time: int = TIME,
    max_time: int | None = None,
    codec: str = "none",
    flags: int = 0,
    producer: tuple[int, int, int] = (-1, -1, -1),
    count: int | None = None,
    last_delta: int | None = None,
    base_offset: int = 0,
    magic: int = 2,
    crc_error: int = 0,
) -> bytes:
    """`producer` is an id, an epoch and a sequence number. A number of `records` makes that many small ones."""
    if isinstance(records, int):
        records = [record(index, b"value %d" % index) for index in range(records)]
    count = len(records) if count is None else count
    checked = _CHECKED.pack(
        CODECS.index(codec) | flags,
        count - 1 if last_delta is None else last_delta,
        time,
        time if max_time is None else max_time,
        *producer,
        count,
    ) + _compress(codec, b"".join(records))
    return _FRONT.pack(base_offset, len(checked) + 9, -1, magic, _crc32c(checked) ^ crc_error) + checked


def describe(data: bytes) -> list[str]:
    """One line for each whole batch. A fetch may end in part of a batch, which clients ignore."""
    lines = []
    while len(data) >= _FRONT.size + _CHECKED.size:
        offset, length, epoch, magic, crc = _FRONT.unpack_from(data)
        if not _FRONT.size < 12 + length <= len(data):
            break
        checked, data = data[_FRONT.size : 12 + length], data[12 + length :]
        flags, last_delta, _, max_time, _, producer_epoch, sequence, count = _CHECKED.unpack_from(checked)
        if flags & CONTROL:
            # A marker has the broker's own time.
            max_time = 0
        lines.append(
            f"offsets={offset}..{offset + last_delta} count={count} epoch={epoch} flags={flags} max_time={max_time}"
            f" payload={zlib.crc32(checked[_CHECKED.size :]):08x}"
            + (f" sequence={producer_epoch}/{sequence}" if (producer_epoch, sequence) != (-1, -1) else "")
            + (f" magic={magic}" if magic != 2 else "")
            + (" bad-crc" if crc != _crc32c(checked) else "")
        )
    return lines


def _compress(codec: str, plain: bytes) -> bytes:
    """All but gzip are one block of literal bytes in the codec's framing."""
    size = len(plain)
    match codec:
        case "gzip":
            return gzip.compress(plain, mtime=0)
        case "snappy":
            return _unsigned(size) + b"\xf4" + struct.pack("<H", size - 1) + plain
        case "lz4":
            return bytes.fromhex("04224d18604082") + struct.pack("<I", size | 1 << 31) + plain + bytes(4)
        case "zstd":
            return bytes.fromhex("28b52ffd0000") + (size << 3 | 1).to_bytes(3, "little") + plain
    return plain


def _sized(data: bytes | None) -> bytes:
    return _varint(-1) if data is None else _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return _unsigned(number << 1 ^ number >> 63)


def _unsigned(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _unsigned(number >> 7)


def _crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF
