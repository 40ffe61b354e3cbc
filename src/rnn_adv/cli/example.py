from pathlib import Path
from typing import Annotated

from typer import Option

from rnn_adv import files
from rnn_adv.cli.console import print_text
from rnn_adv.cli.outputs import OutputKind, check_outputs, read_head


def _build_example_kind(text: str) -> OutputKind:
    """A simulated log says so in its header; a table is known by its column names."""
    marker = b"\n#note\tsimulated by rnn-adv" if text.startswith("#") else text[: text.index("\n")].encode()
    return OutputKind("an example file", lambda path: marker in read_head(path))


def run_command(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write them.")] = Path("example"),
) -> None:
    """Write small simulated files to try the other commands on."""
    from rnn_adv.datasets import simulated_kdd, simulated_zeek

    yesterday = simulated_zeek.simulate_office_day(1, has_attacks=False)
    today = simulated_zeek.simulate_office_day(2, has_attacks=True)
    contents = {
        "simulated-yesterday.conn.log": ("an office's ordinary day, as Zeek logs it", yesterday["conn"]),
        "simulated-yesterday.dns.log": ("its DNS queries", yesterday["dns"]),
        "simulated-today.conn.log": (
            "the next day, with a beacon, scans, brute force, an upload and a long connection",
            today["conn"],
        ),
        "simulated-today.dns.log": ("its DNS queries, with a tunnel", today["dns"]),
        "simulated-kdd.csv": (
            "labelled connections in NSL-KDD's format",
            simulated_kdd.simulate_records(2000).write_csv(),
        ),
    }
    check_outputs(*((output / name, _build_example_kind(text)) for name, (_, text) in contents.items()))
    with files.commit_together():
        for name, (_, text) in contents.items():
            files.write_atomic(output / name, text)
    for name, (description, _) in contents.items():
        print_text(f"{output / name}: {description}")
