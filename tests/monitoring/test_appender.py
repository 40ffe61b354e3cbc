import pytest

from rnn_adv import InputError
from rnn_adv.monitoring.appender import Appender


@pytest.mark.parametrize(
    ("replayed", "expected"),
    [
        (b"two\nthree\n", b"one\ntwo\nthree\n"),
        (b"four\nthree\ntwo\n", b"one\ntwo\nfour\nthree\n"),
        (b"two\ntwo\n", b"one\ntwo\ntwo\n"),
        (b"one\n", b"one\ntwo\none\n"),
    ],
)
def test_lines_after_the_checkpoint_are_not_written_again(tmp_path, replayed, expected):
    (path := tmp_path / "out").write_bytes(b"one\ntwo\nthr")
    with Appender(path) as output:
        output.resume_from(4, [])
        output.write(replayed)
    assert path.read_bytes() == expected


def test_an_unterminated_line_from_before_the_first_start_is_kept(tmp_path):
    (path := tmp_path / "out").write_bytes(b"one")
    with Appender(path) as output:
        output.write(b"two\n")
    assert path.read_bytes() == b"one\ntwo\n"


def test_a_truncation_just_before_a_write_does_not_cost_the_header(tmp_path):
    with Appender(path := tmp_path / "out") as output:
        output.write(b"row,score\n1,0.5\n")
        path.write_bytes(b"")
        output.write(b"2,0.7\n")
    assert path.read_bytes() == b"row,score\n2,0.7\n"


def test_a_second_exclusive_appender_is_refused(tmp_path):
    with Appender(tmp_path / "out", is_exclusive=True), pytest.raises(InputError, match="another rnn-adv"):
        Appender(tmp_path / "out", is_exclusive=True)
