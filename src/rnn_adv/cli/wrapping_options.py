"""Options that describe a third-party model, shared by `audit` and `attack`."""

from typing import Annotated

from typer import Option

_PANEL = "Third-party models"

Threshold = Annotated[
    float | None,
    Option(
        metavar="X", rich_help_panel=_PANEL, help="A probability for two classes, otherwise a difference of logits."
    ),
]
Classes = Annotated[
    str | None, Option(metavar="NAME,...", rich_help_panel=_PANEL, help="The names of the model's outputs, in order.")
]
BenignOutput = Annotated[
    str | None, Option(metavar="NAME", rich_help_panel=_PANEL, help="The model's benign class, by name or number.")
]
SchemaName = Annotated[
    str | None,
    Option("--schema", metavar="NAME|FILE", rich_help_panel=_PANEL, help="A built-in schema, a TOML file, or infer."),
]
BenignClass = Annotated[
    list[str] | None,
    Option(metavar="LABEL", rich_help_panel=_PANEL, help="A label of the data that is benign; may be repeated."),
]


def split_names(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]
