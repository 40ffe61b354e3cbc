"""Input past a stated limit is refused, in a process whose memory is capped."""

import json
import subprocess
import sys
import zipfile
from compression import zstd

import pytest

from tests.support.table_formats import format_csv, format_workbook

MEMORY_MARGIN = 1 << 30  # bytes beyond what the imports take
SCRIPT = f"""
import json, re, resource, sys
import polars as pl
from rnn_adv import InputError, read

read(pl.DataFrame(dict(size=[1, 2], label=[0, 1])))
limit = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) + {MEMORY_MARGIN}
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for path, schema in json.loads(sys.argv[1]):
    try:
        print("read", len(read(path, schema)))
    except InputError as error:
        print(error)
"""


def write_oversized_workbook(path):
    path.write_bytes(format_workbook({"Data": [["size", "label"], [1, 0]]}))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/padding.xml", "")
        archive.filelist[-1].file_size = 5 << 30


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap uses /proc")
def test_each_limit_is_refused_under_a_memory_cap(test_frame, tmp_path):
    many_services = test_frame.sample(12_000, with_replacement=True, seed=0).with_row_index()
    contents = {
        "line 1 is longer than the limit": zstd.compress(b"9" * (1 << 24)) * 256,
        "500,001 columns; the limit is 20,000": b"1," * 500_000 + b"1\n",
        "the limit for a schema is 10,000 fields": (b"1," * 15_000 + b"0\n") * 3,
        "more than 256 different values": b"size,label\n" + b"".join(b"1,c%d\n" % code for code in range(5000)),
        "service has more than the limit of 10,000": format_csv(
            many_services.with_columns(service="s" + many_services["index"].cast(str))
        ),
        "extends to cell XFD1048576": format_workbook({"Data": [["size", "label"], [1, 0]]}, {"XFD1048576": "x"}),
    }
    schemas = {
        "larger than the limit of 16 MiB": "#" * (17 << 20),
        "nested too deeply": "name = " + "[" * 100_000,
        "nested more than 60 deep": f'name = "a"\nrules = ["{"-" * 99}x > 0"]\nfields = [{{name = "x"}}]',
    }
    arguments = []
    for index, content in enumerate(contents.values()):
        (path := tmp_path / f"{index}.data").write_bytes(content)
        arguments.append((str(path), None))
    for index, text in enumerate(schemas.values()):
        (path := tmp_path / f"{index}.toml").write_text(text)
        arguments.append((str(tmp_path / "3.data"), str(path)))
    write_oversized_workbook(tmp_path / "large.xlsx")
    arguments.append((str(tmp_path / "large.xlsx"), None))
    result = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected, message in zip([*contents, *schemas, "limit of 4 GiB"], result.stdout.splitlines(), strict=True):
        assert expected in message
