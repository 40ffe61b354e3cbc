"""Random edits of a file's bytes, for property tests."""

from hypothesis import strategies as st

INSERTIONS = [
    b"",
    *(bytes([byte]) for byte in b"\n\r\t\0\xff,;\"'#-.{}[]():=% "),
    *(b"nan", b"1e999", b"-1", b"null", b"true", b"9" * 400, b"\\ud800", b"[" * 5000, b'{"a":' * 5000),
    *(b"\n#fields\tts\n", b"\n#path\tdns\n", b"\n#separator ,\n", b"\n@data\n"),
]
# Each edit: a relative position, the number of bytes to delete there, and the bytes to insert.
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([0, 0, 1, 1, 5, 200, 10**6]), st.sampled_from(INSERTIONS)),
    min_size=1,
    max_size=4,
)


def apply_edits(content, edits):
    for position, deleted_count, insertion in edits:
        offset = int(position * len(content))
        content = content[:offset] + insertion + content[offset + deleted_count :]
    return content
