"""What a sensor's module declares about its logs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import polars as pl

from rnn_adv.sensors.fields import FieldParser


@dataclass(frozen=True)
class LogFormat:
    """The fields of one sensor's logs, and the conversion of its record types to event frames."""

    type_field: str  # named in the error for a record of unknown type
    classify_records: Callable[[FieldParser], pl.Series]  # each record's type; null if it has none
    # By record type: the name of its frame in `Events`, and the function that builds it. Other types are skipped.
    converters: Mapping[str, tuple[str, Callable[[FieldParser], pl.DataFrame]]]
    text_fields: tuple[str, ...]
    numeric_fields: tuple[str, ...]
    # The fields that only DNS and TLS records need: text, and lists.
    name_fields: tuple[str, ...]
    list_fields: Mapping[str, pl.DataType]
    is_nested: bool = False  # whether a dot in a field name means a nested JSON object

    def select_connections(self) -> LogFormat:
        """Return the format that skips DNS and TLS records, and does not parse their fields."""
        return replace(
            self,
            converters={name: each for name, each in self.converters.items() if each[0] not in ("dns", "tls")},
            name_fields=(),
            list_fields={},
        )
