"""What the site did in its training logs. It holds addresses and names, so it is stored apart from the model."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import polars as pl
import safetensors
import safetensors.numpy

from rnn_adv import files
from rnn_adv.addresses import join_addresses, split_addresses
from rnn_adv.behavior.home import HomeNetworks
from rnn_adv.compute.state import State, decode_frame, encode_frame
from rnn_adv.errors import InputError

FORMAT = 1
MAX_BYTES = 1 << 31
METADATA_KEY = "rnn-adv-baseline"


@dataclass(frozen=True)
class Baseline:
    """`tables` hold, by entity kind, the largest values of each entity in any window of the training logs."""

    home: HomeNetworks
    tables: dict[str, pl.DataFrame]
    spans: dict[str, float]  # by table: the seconds that its longest window covers
    typical_values: dict[str, dict[str, float]] = field(default_factory=dict)  # by kind and field: the site's median
    background: dict[str, float] = field(default_factory=dict)  # by behavior: the largest inbound size, if common

    def get_scale(self, table: str, span: float) -> float:
        """Return the factor by which totals over `span` seconds are expected to exceed those in `table`."""
        return max(1.0, span / self.spans[table])


def get_baseline_path(model_path: files.PathLike) -> Path:
    return Path(f"{model_path}.baseline")


def _compute_digest(description: str, tensors: State) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(tensors[name])
    return digest.hexdigest()


def save_baseline(baseline: Baseline, path: files.PathLike) -> None:
    """Write `baseline` as a safetensors file of Arrow tables, readable by its owner only."""
    tensors = {name: encode_frame(split_addresses(table)) for name, table in baseline.tables.items()}
    settings = {name: value for name, value in vars(baseline).items() if name != "tables"}
    description = json.dumps(settings | {"format": FORMAT, "home": asdict(baseline.home)})
    # One metadata key, since safetensors writes several in random order.
    metadata = {METADATA_KEY: json.dumps([description, _compute_digest(description, tensors)])}
    files.write_atomic(path, safetensors.numpy.save(tensors, metadata), private=True)


def load_baseline(path: files.PathLike) -> Baseline:
    """Read a file that `save_baseline` wrote. Anything else is an `InputError`."""
    if Path(path).stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 30} GiB for a baseline")
    Path(path).open("rb").close()  # safetensors reports a denied permission as a missing file
    try:
        with safetensors.safe_open(path, "numpy") as file:
            (description, digest), tensors = json.loads(file.metadata()[METADATA_KEY]), file.get_tensors()
        if digest != _compute_digest(description, tensors):
            raise ValueError
        settings = json.loads(description)
        if (version := settings.pop("format")) != FORMAT:
            raise InputError(
                f"{path}: the baseline has format {version!r}, and this rnn-adv reads {FORMAT}; upgrade it"
            )
        home = HomeNetworks(tuple(settings["home"]["networks"]), settings["home"]["origin"])
        tables = {name: join_addresses(decode_frame(data)) for name, data in tensors.items()}
        return Baseline(**settings | {"home": home, "tables": tables})
    except InputError:
        raise
    except safetensors.SafetensorError, pl.exceptions.PolarsError, AttributeError, LookupError, TypeError, ValueError:
        raise InputError(f"{path}: not an rnn-adv baseline, or a damaged one") from None
