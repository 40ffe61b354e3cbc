"""The parts that every study's report has: what was run, and the limits of its results."""

from typing import Any

from rnn_adv.report.page import Section, Table


def build_provenance_section(results: dict[str, Any]) -> Section:
    rows = [
        [
            name,
            data["split"],
            f"{data['train_records']:,}",
            f"{data['test_records']:,}",
            "; ".join(f"{file_name} {digest[:12]}" for file_name, digest in data["sha256"].items()),
        ]
        for name, data in results["data"].items()
    ]
    seed_count = results["seeds"]
    seeds = f"the mean ± standard deviation of {seed_count} seeds" if seed_count > 1 else "from one seed"
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return Section(
        "What was run",
        [
            f"Figures are {seeds}; curves, confusion matrices and examples are the first seed's. "
            f"Versions: {versions}. results.json holds every setting and every run.",
            Table("data", "Data", ["Dataset", "Split", "Training records", "Test records", "SHA-256"], rows, -1),
        ],
    )


def list_caveats(results: dict[str, Any]) -> list[str]:
    caveats = []
    if any(data["simulated"] for data in results["data"].values()):
        caveats.append(
            "The data is SIMULATED: synthetic connections in NSL-KDD's format. These figures say nothing about the "
            "real dataset."
        )
    caveats += [f"Missing data: {description}." for description in results["missing"]]
    if results["settings"]["tiny"]:
        caveats.append("This is a tiny run, which only shows that the study works.")
    elif sample_size := results["settings"].get("sample"):
        caveats.append(
            f"This run uses at most {sample_size:,} training and {sample_size:,} test records, so its findings can "
            "differ from the full study's. Omit --sample to use all the records."
        )
    return caveats
