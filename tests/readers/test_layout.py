"""Only titles and headers precede the first record: no record is mistaken for one."""

import pytest

from rnn_adv.readers.layout import detect_layout, has_column_names

RECORDS = ["tcp,5,7,normal", "udp,6,8,attack", "tcp,1,2,normal"]
NAMES = "proto,sent,received,label"
TEXT_RECORDS = ["tcp,web,done,normal", "udp,dns,refused,attack"] * 3
LAYOUTS = {
    "header": ([NAMES, *RECORDS], 0, 1),
    "no header": (RECORDS, None, 0),
    "groups, names and units": (["flow,size,size,flow", NAMES, "name,B,B,name", *RECORDS], 1, 3),
    "units of the numbers only": ([NAMES, ",-,B,", *RECORDS], 0, 2),
    "first record has blank numbers": ([NAMES, "gre,-,-,other", *RECORDS], 0, 1),
    "first record has mistyped numbers": ([NAMES, "tcp,five,seven,normal", *RECORDS], 0, 1),
    "no header and blank numbers": (["tcp,-,-,normal", *RECORDS], None, 0),
    "only text": ([NAMES, *TEXT_RECORDS], 0, 1),
    "only text and no header": (TEXT_RECORDS, None, 0),
    "text until a numeric category": ([NAMES, "gre,a,b,other", *TEXT_RECORDS, "tcp,8080,done,normal"], 0, 1),
    "text until numbers": ([NAMES, *(f"p{i},a{i},b{i},c{i}" for i in range(6)), *RECORDS], 0, 1),
    "a name that is also a value": (["sent,attack", "5,attack", "6,normal", "7,attack"], 0, 1),
    "index column": ([",proto,label", "0,tcp,normal", "1,udp,attack"], 0, 1),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_the_header_and_the_first_record_are_found(case):
    lines, header_index, record_start = LAYOUTS[case]
    layout = detect_layout([(number, line.split(",")) for number, line in enumerate(lines, 1)])
    assert layout.header == (None if header_index is None else lines[header_index].split(","))
    assert layout.record_start == record_start


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Column1,Column2", False),
        ("_c0,_c1", False),
        ("Column1,label", True),
        ("Column1,Column3", True),
        ("f1,f2", True),
    ],
)
def test_placeholders_are_not_names(header, expected):
    assert has_column_names(header.split(",")) is expected
