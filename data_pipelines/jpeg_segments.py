"""Pillow forgives faults in a JPEG's structure that stop DALI or TorchCodec. This finds them."""

import re

_HUFFMAN_TABLES, _START_OF_SCAN, _BASELINE, _EXTENDED, _PROGRESSIVE = 0xC4, 0xDA, 0xC0, 0xC1, 0xC2
_QUANTISATION, _RESTART_INTERVAL, _COMMENT, _METADATA = 0xDB, 0xDD, 0xFE, range(0xE0, 0xF0)
_BETWEEN_SCANS = {_HUFFMAN_TABLES, _START_OF_SCAN, _RESTART_INTERVAL}
_BEFORE_SCANS = {*_BETWEEN_SCANS, _BASELINE, _PROGRESSIVE, _QUANTISATION, _COMMENT, *_METADATA}
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
END_OF_IMAGE = b"\xff\xd9"


def is_well_formed(jpeg: bytes) -> bool:
    """Baseline or progressive, with its own Huffman tables, and nothing astray between or after segments."""
    allowed, tables, is_baseline = _BEFORE_SCANS, set[int](), False
    position = 2
    while position + 4 <= len(jpeg):
        marker = jpeg[position + 1]
        if jpeg[position] != 0xFF or marker not in allowed:
            return False
        end = position + 2 + int.from_bytes(jpeg[position + 2 : position + 4])
        body, position = jpeg[position + 4 : end], end
        is_baseline |= marker == _BASELINE
        if marker == _HUFFMAN_TABLES:
            tables |= _defined_tables(body)
        elif marker == _START_OF_SCAN:
            scan_end = _END_OF_SCAN.search(jpeg, position)
            # Frames from webcams leave the standard tables out, and Pillow supplies them.
            if scan_end is None or (is_baseline and not _used_tables(body) <= tables):
                return False
            allowed, position = set() if is_baseline else _BETWEEN_SCANS, scan_end.start()
    return jpeg[position:] == END_OF_IMAGE


def _defined_tables(segment: bytes) -> set[int]:
    tables = set()
    while segment:
        tables.add(segment[0])
        segment = segment[17 + sum(segment[1:17]) :]
    return tables


def _used_tables(scan_header: bytes) -> set[int]:
    """Each component names a DC and an AC table in one byte."""
    return {table for pair in scan_header[2:-3:2] for table in (pair >> 4, 0x10 | pair & 0xF)}


def has_every_scan(jpeg: bytes) -> bool:
    """Whether the scans that have begun cover every coefficient of every component, to the last bit."""
    components, covered = 0, set[tuple[int, int]]()
    position = 2
    while position + 4 <= len(jpeg) and jpeg[position] == 0xFF:
        marker, end = jpeg[position + 1], position + 2 + int.from_bytes(jpeg[position + 2 : position + 4])
        body, position = jpeg[position + 4 : end], end
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            components = body[5]
        elif marker == _START_OF_SCAN and end <= len(jpeg):
            first, last, bits = body[-3:]
            if not bits & 0xF:
                covered |= {(component, at) for component in body[1:-3:2] for at in range(first, last + 1)}
            scan_end = _END_OF_SCAN.search(jpeg, position)
            position = scan_end.start() if scan_end else len(jpeg)
    return len(covered) == 64 * components > 0


def padded_endings() -> list[bytes]:
    """Endings that a decoder reads into, with different results, only if it is short of data."""
    restarts = [b"", *(bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))]
    fillers = (b"\x00" * 64, b"\x5a\xa5\x3c" * 21, b"\xd3\x96" * 32)
    return [b"".join(restart + filler for restart in restarts) + END_OF_IMAGE for filler in fillers]
