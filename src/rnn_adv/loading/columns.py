"""Match a table's columns to a schema's fields."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rnn_adv.errors import InputError, build_unknown_name_error, format_names
from rnn_adv.readers.layout import has_column_names
from rnn_adv.readers.table import Table
from rnn_adv.schema import Schema, normalize_name


@dataclass(frozen=True)
class ColumnMapping:
    fields: list[list[int]]  # for each field, the indices of all the columns with its name
    labels: list[int]  # indices of the label columns; an empty cell falls back to the next column
    missing: list[str]  # names of the fields without a column


class ColumnResolver:
    """Looks columns up by their exact name, then ignoring case and punctuation."""

    def __init__(self, header: Sequence[str]) -> None:
        self.by_name: dict[str, list[int]] = defaultdict(list)
        self.by_normalized_name: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(header):
            self.by_name[name].append(index)
            self.by_normalized_name[normalize_name(name)].append(index)

    def find_all(self, *names: str) -> list[int]:
        """Return the indices of the columns with the first of `names` that the header has."""
        for name in names:
            exact = self.by_name.get(name) or self.by_name.get(f"'{name}")  # `escape_formula` adds the apostrophe
            if indices := exact or self.by_normalized_name.get(normalize_name(name)):
                return indices
        return []

    def find_first(self, *names: str) -> int | None:
        return next(iter(self.find_all(*names)), None)


def resolve_header(table: Table, schema: Schema) -> Sequence[str] | None:
    """Return the header of `table` or, if it names no columns, the layout of `schema` with the same width."""
    if has_column_names(table.header):
        return table.header
    if table.header is not None:
        resolver = ColumnResolver(table.header)
        if not table.header or all(resolver.find_all(field.name, *field.aliases) for field in schema.fields):
            return table.header  # the schema was inferred from such placeholders
    layouts = schema.layouts or (schema.names, (*schema.names, schema.label_columns[0]))
    by_width = {len(layout): layout for layout in layouts}
    return by_width.get(table.width) or by_width.get(table.width - 1 if table.width > max(by_width) else -1)


def match_columns(table: Table, schema: Schema, label: str | None = None) -> ColumnMapping:
    """Find the columns of `table` that hold the fields and labels of `schema`. `label` names the label column."""
    header = resolve_header(table, schema) or ()
    resolver = ColumnResolver(header)
    fields = [resolver.find_all(field.name, *field.aliases) for field in schema.fields]
    missing = [name for name, indices in zip(schema.names, fields, strict=True) if not indices]
    if missing:
        return ColumnMapping(fields, [], missing)
    is_placeholder_label = label is not None and ColumnResolver(table.header or ()).find_all(label)
    labels = find_label_columns(table.name, table.header or () if is_placeholder_label else header, schema, label)
    # With a closed label set, the column after the fields is safe to try: wrong values are refused.
    next_index = max(indices[-1] for indices in fields) + 1
    if not labels and not schema.open_labels and next_index < len(header) and header[next_index]:
        labels = [next_index]
    return ColumnMapping(fields, labels, missing)


def find_label_columns(source: str, header: Sequence[str], schema: Schema, label: str | None) -> list[int]:
    """Return the index in `header` of the column `label` or, without it, of each of the schema's label columns."""
    resolver = ColumnResolver(header)
    names = schema.label_columns if label is None else [label]
    indices = [index for name in names if (index := resolver.find_first(name)) is not None]
    if label is not None and not indices:
        raise InputError(f"{source}: {build_unknown_name_error('label column', label, header)}")
    return indices


def describe_mismatch(table: Table, schema: Schema, missing: list[str]) -> str:
    """Return the error message for a `table` that lacks the `missing` fields of `schema`."""
    field_count = len(schema.fields)
    if resolve_header(table, schema) is None:
        widths = sorted({len(layout) for layout in schema.layouts} or {field_count, field_count + 1})
        return (
            f"{table.name}: no header and {table.width} column(s), but {schema.name} records without a header have "
            f"{' or '.join(map(str, widths))}"
        )
    return f"{table.name}: lacks {len(missing)} of the {field_count} fields of {schema.name}: {format_names(missing)}"
