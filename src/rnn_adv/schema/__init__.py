"""Record types: fields, the rules between them, and labels."""

from rnn_adv.schema.fields import Amount, Category, Count, Field, Flag, Rate, normalize_name
from rnn_adv.schema.records import Records
from rnn_adv.schema.schema import ANOMALY, ANY_ATTACK, Schema

__all__ = [
    "ANOMALY",
    "ANY_ATTACK",
    "Amount",
    "Category",
    "Count",
    "Field",
    "Flag",
    "Rate",
    "Records",
    "Schema",
    "normalize_name",
]
