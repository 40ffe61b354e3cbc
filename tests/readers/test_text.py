import bz2
import csv
import gzip
import io
import lzma
import zlib
from compression import zstd
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import InputError
from rnn_adv.readers import text
from rnn_adv.readers.compression import open_decompressed

LINES = "".join(f"line {number * 7919 % 10007}\n" for number in range(5000))


def read_blocks(data):
    return text.read_blocks(open_decompressed(io.BufferedReader(io.BytesIO(data))), "input")


@given(st.lists(st.sampled_from(["a", "é", "😀", "\n", "\r", "\r\n", '"'])).map("".join), st.integers(1, 20))
def test_blocks_hold_the_lines_that_python_reads(content, block_size):
    expected = [line.removesuffix("\n") + "\n" for line in io.StringIO(content, newline=None)]
    with patch.object(text, "BLOCK_SIZE", block_size):
        blocks = list(read_blocks(content.encode("utf-8-sig") if content else b""))
    assert "".join(block.text for block in blocks) == "".join(expected)
    assert all(block.text.startswith(expected[block.line - 1]) for block in blocks)


@given(st.lists(st.lists(st.text('a,"\n', max_size=9), min_size=2, max_size=2)), st.integers(1, 40))
def test_no_block_ends_inside_a_quoted_cell(rows, block_size):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    with patch.object(text, "BLOCK_SIZE", block_size):
        blocks = list(read_blocks(buffer.getvalue().encode()))
    assert [row for block in blocks for row in csv.reader(io.StringIO(block.text))] == rows


@pytest.mark.parametrize("module", [gzip, zstd, lzma, bz2])
def test_concatenated_compressed_streams_are_read(module):
    assert [block.text for block in read_blocks(module.compress(LINES.encode()) * 2)] == [LINES * 2]


def test_a_truncated_gzip_file_yields_every_whole_line_before_the_error():
    data = gzip.compress(LINES.encode())[:5000]
    recoverable = zlib.decompressobj(31).decompress(data).decode()
    blocks = read_blocks(data)
    assert next(blocks).text == recoverable[: recoverable.rindex("\n") + 1]
    with pytest.raises(InputError, match=f"past line {recoverable.count('\n')}:"):
        next(blocks)


def test_an_endless_first_line_is_refused():
    with open("/dev/zero", "rb") as stream, pytest.raises(InputError, match="line 1 is longer"):
        next(text.read_blocks(stream, "input"))
