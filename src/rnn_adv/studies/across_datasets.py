"""The paper's scenarios and the hardened detector on every available dataset."""

from rnn_adv.studies.runner import Study
from rnn_adv.studies.scenarios import SETTINGS, run_scenarios

STUDY = Study(
    "datasets", run_scenarios, ("paper", "standard", "hardened"), SETTINGS, seed_count=1, uses_all_datasets=True
)
