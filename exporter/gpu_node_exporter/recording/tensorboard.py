"""Scalars as the records of a TensorBoard event file.

This is written by hand because the libraries that do it import torch wherever it is installed,
and write from a queue that blocks its caller once the disk is full.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import reduce

# Field numbers of tensorflow.Event, Summary and Summary.Value, and protobuf's wire types.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = 1, 2, 3, 5
_VALUE, _TAG, _SIMPLE_VALUE = 1, 1, 2
_VARINT, _64_BITS, _BYTES, _32_BITS = 0, 1, 2, 5

_CASTAGNOLI = 0x82F63B78
_CRC_TABLE = [
    reduce(lambda crc, _: crc >> 1 ^ (_CASTAGNOLI if crc & 1 else 0), range(8), byte)
    for byte in range(256)
]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, wire_type: int, data: bytes) -> bytes:
    length = _varint(len(data)) if wire_type == _BYTES else b""
    return bytes([number << 3 | wire_type]) + length + data


def _record(timestamp: float, fields: bytes) -> bytes:
    event = _field(_WALL_TIME, _64_BITS, struct.pack("<d", timestamp)) + fields
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def first_record(timestamp: float) -> bytes:
    return _record(timestamp, _field(_FILE_VERSION, _BYTES, b"brain.Event:2"))


def scalars_record(timestamp: float, step: int, scalars: Mapping[str, float]) -> bytes:
    values = (
        _field(_TAG, _BYTES, tag.encode())
        + _field(_SIMPLE_VALUE, _32_BITS, struct.pack("<f", value))
        for tag, value in scalars.items()
    )
    summary = b"".join(_field(_VALUE, _BYTES, value) for value in values)
    return _record(
        timestamp, _field(_STEP, _VARINT, _varint(step)) + _field(_SUMMARY, _BYTES, summary)
    )
