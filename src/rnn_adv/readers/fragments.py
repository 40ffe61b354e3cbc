"""Lines that a rotation cut in two: `copytruncate` copies whatever part of a line the sensor has written."""

import json


def is_json_object(line: bytes) -> bool:
    """Return whether `line` is one whole JSON object."""
    try:
        return isinstance(json.loads(line), dict)
    except ValueError, RecursionError:
        return False


def _get_separator(line: bytes) -> bytes:
    return b"\t" if b"\t" in line else max(b",", b";", key=line.count)


def _list_records(lines: bytes) -> list[bytes]:
    """Return the records of `lines` but the first line, which may be partial."""
    return [line for line in lines.splitlines()[1:] if line.strip() and not line.startswith(b"#")]


def is_whole_record(line: bytes, nearby_lines: bytes) -> bool:
    """Return whether `line` is a JSON object, or has as many fields as one of `nearby_lines`."""
    if line.startswith(b"{"):
        return is_json_object(line)
    separator = _get_separator(line)
    return any(record.count(separator) == line.count(separator) > 0 for record in _list_records(nearby_lines))


def is_continuation(fragment: bytes, first_line: bytes, nearby_lines: bytes) -> bool:
    """Return whether `first_line` of a log completes `fragment`, the unterminated end of the log before it."""
    joined = fragment + first_line
    if fragment.startswith(b"{"):
        return is_json_object(joined)
    if first_line.startswith((b"#", b"{")):
        return False
    if fragment.startswith(b"#") or not (records := _list_records(nearby_lines)):
        return True
    separator = _get_separator(joined)
    if separator not in fragment:  # the field count is the same with and without the fragment
        return any(record.find(separator) == joined.find(separator) for record in records)
    return is_whole_record(joined, nearby_lines)
