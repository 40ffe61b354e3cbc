"""The paper's study and its open questions. Each returns its results as data, which its page only displays."""

from typing import Any

from rnn_adv.errors import build_unknown_name_error
from rnn_adv.files import PathLike
from rnn_adv.studies import across_datasets, depth, optimizers, reproduce, transfer
from rnn_adv.studies.data import DataMode
from rnn_adv.studies.runner import execute_study

STUDIES = {module.STUDY.name: module.STUDY for module in (reproduce, transfer, depth, optimizers, across_datasets)}


def run_study(
    name: str,
    output_directory: PathLike,
    *,
    seeds: int | None = None,
    data: DataMode = "download",
    tiny: bool = False,
    sample: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Run the study `name` with `seeds` seeds, and return the results for `report.write_report`.

    Finished runs are cached in `output_directory`, so that the study can resume. `sample` limits the number of
    training and of test records. `scheduler` is the address of a Dask cluster.
    """
    if name not in STUDIES:
        raise build_unknown_name_error("study", name, STUDIES)
    return execute_study(
        STUDIES[name], output_directory, seed_count=seeds, mode=data, tiny=tiny, sample_size=sample, scheduler=scheduler
    )
