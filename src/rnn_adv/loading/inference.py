"""Infer a schema for a table that no built-in schema fits."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

import numpy as np

from rnn_adv.errors import InputError, build_unknown_name_error, format_names
from rnn_adv.loading.cells import MAX_CATEGORY_LENGTH, normalize_cell
from rnn_adv.loading.columns import ColumnResolver, match_columns, resolve_header
from rnn_adv.loading.profiles import ColumnProfile, profile_columns
from rnn_adv.readers.layout import has_column_names
from rnn_adv.readers.table import Table
from rnn_adv.schema import ANY_ATTACK, Field, Schema, normalize_name
from rnn_adv.schema.fields import MAX_CATEGORIES, normalize_category
from rnn_adv.schema.records import merge_names
from rnn_adv.schema.schema import MAX_CLASSES, MAX_FIELDS, normalize_label

log = logging.getLogger(__name__)

MAX_INFERRED_CATEGORIES = 1000
# Names of multi-class labels precede names of labels that are usually binary.
LABEL_NAMES = (
    "attack_cat", "attack_category", "attack_type", "attack_class", "attack_name", "label", "labels", "class", "attack",
    "target", "category", "verdict", "outcome", "is_attack", "is_malicious", "malicious", "anomaly", "y",
)  # fmt: skip
_BENIGN_NAMES = ("benign", "normal", "legitimate", "legit", "clean", "background", "benigntraffic", "normaltraffic")
_BENIGN_LABELS = (*_BENIGN_NAMES, "0", "false", "no")
_UNDECIDED_LABELS = ("", "?", "-", "na", "nan", "null", "tbd", "unknown")
_IDENTIFIER_NAME = re.compile(
    r"(^|_)(id|uid|uuid|guid|idx|index|unnamed|ts|timestamp|date|datetime|epoch|addr|address|mac|sport|"
    r"(src|source|orig|client)_?port|orig_p|(src|dst|dest|source|destination)_?ip)(_\d+)?$"
    r"|^(ip|no|row|time|[sle]time|(start|end|first|last)_?(time|seen))$"
)
_LABEL_NAME = re.compile(r"(^|_)(labels?|attack|subcategory|malicious)(_|\d|$)")
# These words mark a second label only if the column also separates benign records from attacks.
_POSSIBLE_LABEL_NAME = re.compile(
    r"(^|_)(class|target|category|verdict|outcome|anomal(y|ous)|y|bad|evil|threat|intrusion|malware|truth|alert|"
    r"benign|normal|suspicious)(_|\d|$)"
)
_ADDRESS_OR_DATE = re.compile(
    r"\d+(\.\d+){3}([:/].*)?|[0-9a-f]*(:[0-9a-f]*){2,}|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ t].*)?", re.IGNORECASE
)
_MAX_CODE_COUNT = 20  # distinct numbers that, mixed with text, count as categories
_MIN_ROWS_FOR_CORRELATION = 50
_MIXED_REASON = "numbers mixed with text"


def _is_mostly_addresses(values: Sequence[str]) -> bool:
    return 2 * sum(bool(_ADDRESS_OR_DATE.fullmatch(value.strip())) for value in values) > len(values)


def _classify_column(profile: ColumnProfile) -> Literal["number", "number with markers", "text"]:
    """Decide how to read a column. Only an isolated typo, which must be reported, leaves a cell unreadable."""
    text_counts, row_count = profile.text_counts, profile.number_count + profile.text_count
    if profile.is_categorical:
        return "text"
    if not profile.text_count:
        return "number"
    if _is_mostly_addresses(list(text_counts)):
        return "text"
    if profile.has_ambiguous_numbers:
        return "number"
    if profile.low >= profile.high:  # no number, or one that is a placeholder, such as 0
        return "text"
    is_rare = profile.text_count <= max(1, row_count // 100) and profile.text_count < profile.number_count
    if is_rare and max(text_counts.values()) == 1:
        return "number"
    has_markers = len(text_counts) <= 5 and not any(re.match(r"\s*[-+]?\d", text) for text in text_counts)
    return "number with markers" if has_markers and len(profile.cells) > _MAX_CODE_COUNT else "text"


def _split_words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def _separates_attacks(profile: ColumnProfile, label_schema: Schema) -> bool:
    """Return whether the column's value alone tells benign records from attacks, with at most 1% of either wrong."""
    side_by_label = {}
    counts: dict[str | None, Counter[bool]] = defaultdict(Counter)
    for cell, label, count in () if profile.label_counts is None else profile.label_counts.iter_rows():
        if label not in side_by_label:
            name = normalize_cell(label)
            is_benign = label_schema.resolve_class(name) == label_schema.benign
            side_by_label[label] = None if label_schema.is_undecided(name) else is_benign
        if (side := side_by_label[label]) is not None:
            counts[cell][side] += count
    totals = [sum(sides[side] for sides in counts.values()) for side in (False, True)]
    error_count = sum(min(sides[False], sides[True]) for sides in counts.values())
    return min(totals) > 0 and 2 * len(counts) <= sum(totals) and 100 * error_count <= min(totals)


def _is_second_label(name: str, profile: ColumnProfile, label_schema: Schema) -> bool:
    """Return whether the column restates the label. Predicting it is not enough: a good feature does that too."""
    words = _split_words(name)
    is_discrete = len(profile.cells) <= MAX_CLASSES and (profile.is_integer or bool(profile.text_count))
    if _LABEL_NAME.search(words):
        return is_discrete
    class_names = {normalize_label(name) for name in label_schema.classes if any(map(str.isalpha, name))}
    label_words = {*_BENIGN_NAMES, "attack", "malicious", "anomaly", *class_names}
    has_label_word = not label_words.isdisjoint([*words.split("_"), *map(normalize_label, profile.text_counts)])
    return bool(has_label_word or _POSSIBLE_LABEL_NAME.search(words)) and _separates_attacks(profile, label_schema)


def _find_exclusion_reason(name: str, profile: ColumnProfile, label_schema: Schema) -> str | None:
    """Return why the column `name` must not be a feature, or None."""
    row_count = profile.number_count + profile.text_count
    if not name or not row_count:
        return "has no name or no values"
    if _is_second_label(name, profile, label_schema):
        return "a second label"
    if _IDENTIFIER_NAME.search(_split_words(name)):
        return "an identifier, address or time, by its name"
    if _classify_column(profile) != "text":
        if profile.is_consecutive and profile.number_count >= 20:
            return "counts the rows"
        is_time = any(9e8 * unit < profile.low and profile.high < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9))
        # A spreadsheet counts days from 1900; these are the years 2000 to 2050.
        is_serial_date = not profile.is_integer and 36_526 < profile.low < profile.high < min(
            profile.low + 1100, 54_789
        )
        return "looks like a timestamp" if is_time or is_serial_date else None
    if _is_mostly_addresses(list(profile.text_counts)):
        return "addresses or dates"
    values = profile.values
    if profile.has_too_many_values or len(values) > min(MAX_INFERRED_CATEGORIES, max(20, row_count // 2)):
        if profile.number_count > profile.text_count > 0:
            return f"{_MIXED_REASON} such as {min(profile.text_counts)[:40]!r}"
        return "text with too many different values"
    if any(len(value) > MAX_CATEGORY_LENGTH for value in values):
        return f"text of over {MAX_CATEGORY_LENGTH:,} characters"
    return None


def _can_be_field(profile: ColumnProfile) -> bool:
    return _classify_column(profile) != "text" or not profile.has_too_many_values


def _build_field(name: str, profile: ColumnProfile) -> Field:
    kind = _classify_column(profile)
    if kind == "text":
        categories = merge_names((), profile.values, normalize_category)[0]
        return Field(name, "category", categories=categories, blank=0.0 if "" in categories else None)
    markers = tuple(sorted({text.strip() for text in profile.text_counts})) if kind == "number with markers" else ()
    low, high = (0.0, 1.0 if profile.high <= 1 else np.inf) if profile.low >= 0 else (-np.inf, np.inf)
    blank = min(profile.low, 0) - 1 if profile.blank_count or markers else None  # below every observed value
    is_wide = profile.high - profile.low > 100 and (profile.low >= -1 or max(profile.high, -profile.low) > 1e4)
    return Field(
        name,
        low=low if blank is None else min(low, blank),
        high=max(1e30, profile.high) if profile.has_infinity else high,
        step=float(profile.is_integer),
        scale="log" if is_wide else "linear",
        blank=blank,
        blank_markers=markers,
        infinite=profile.has_infinity,
    )


def _find_label_column(table: Table, header: list[str], label: str | None, labelled: bool) -> str | None:
    candidates = [label] if label else LABEL_NAMES if has_column_names(table.header) else header[-1:] * labelled
    index = ColumnResolver(header).find_first(*candidates)
    if index is None and label:
        raise InputError(f"{table.name}: {build_unknown_name_error('label column', label, header)}")
    if index is None and labelled:
        raise InputError(
            f"{table.name}: no known dataset, and no column is named like a label; name one of {format_names(header)} "
            "with --label, or use --benign if all the traffic is normal"
        )
    return None if index is None else header[index]


def _infer_labels(name: str, profile: ColumnProfile, benign_values: Sequence[str], labelled: bool) -> Schema:
    """Return a schema with a placeholder field and the classes of the label column `name`."""
    labels = merge_names((), profile.values, normalize_label)[0]
    if profile.has_too_many_values or len(labels) > MAX_CLASSES:
        raise InputError(f"the label column {name!r} has more than {MAX_CLASSES} different values")
    schema = Schema(name="", fields=(Field("placeholder"),), label_columns=(name,), open_labels=True)
    benign_keys = list(map(normalize_label, benign_values)) or _BENIGN_LABELS
    benign = [label for label in labels if normalize_label(label) in benign_keys]
    others = [label for label in labels if label not in benign]
    undecided = [label for label in others if normalize_label(label) in _UNDECIDED_LABELS or schema.is_undecided(label)]
    attacks = [label for label in others if label not in undecided and schema.resolve_class(label) != ANY_ATTACK]
    # Records to audit, or with placeholder labels, need not include a benign one.
    has_only_attacks = len(others) - len(undecided) == 1 or not attacks
    if not benign and (len(undecided) == len(labels) or (has_only_attacks and not labelled)):
        benign = list(benign_values) or ["Normal"]
    # An absent benign value is accepted only where it cannot be a misspelling of a present one.
    for value in benign_values:
        if normalize_label(value) not in map(normalize_label, benign):
            if labelled or get_close_matches(value.lower(), list(map(str.lower, others))):
                raise build_unknown_name_error(f"value of {name!r}", value, labels)
            benign.append(value)
    # Beside 1, 0 is benign. Among more numbers it may only be the class that sorts first.
    if not benign or (not benign_values and normalize_label(benign[0]) == "0" and len(others) > len(undecided) + 1):
        choices = format_names((label or "''" for label in labels), 12)
        raise InputError(f"which value of {name!r} is the benign class? Name one of {choices} with --benign-class")
    benign_name = benign[0] or "Normal"
    spellings = {label: benign_name for label in benign if label != benign_name}
    return replace(schema, classes=(benign_name, *attacks), labels=spellings, undecided=tuple(undecided))


def _get_header(table: Table) -> list[str]:
    return list(table.header or (f"column_{number}" for number in range(1, table.width + 1)))


def _find_columns(header: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the entries of `header` that `names` refer to."""
    resolver = ColumnResolver(header)
    return list(dict.fromkeys(header[index] for name in names if (index := resolver.find_first(name)) is not None))


def infer_schema(
    first_table: Table, tables: Iterable[Table], label: str | None, benign_values: Sequence[str], labelled: bool,
    keep_columns: Collection[str],
) -> Schema:  # fmt: skip
    """Infer a schema from the header of `first_table` and every row of `tables`, which include it.

    `label` names the label column, and `benign_values` its benign values. If the columns are unnamed and `labelled`
    is true, the last is the label. `keep_columns` become fields even if they are unsuitable as features.
    """
    source, header = first_table.name, _get_header(first_table)
    if len(header) > MAX_FIELDS + 1:
        raise InputError(f"{source}: {len(header):,} columns; the limit for a schema is {MAX_FIELDS:,} fields")
    if len(header) == 1 and (labelled or not re.fullmatch(r"[\w-]*", header[0])):
        raise InputError(
            f"{source}: only one column was found; separate columns by commas, semicolons, tabs, spaces or |"
        )
    label_name, kept_names = (
        _find_label_column(first_table, header, label, labelled),
        _find_columns(header, keep_columns),
    )
    limits = dict.fromkeys(header, MAX_INFERRED_CATEGORIES) | dict.fromkeys(kept_names, MAX_CATEGORIES)
    profiles = {name: ColumnProfile(limit) for name, limit in limits.items()}
    profile_columns(tables, header, profiles, label_name)
    schema = Schema(
        name="", fields=(Field("placeholder"),), classes=(next(iter(benign_values), "") or "Normal",), open_labels=True
    )
    if label_name is not None:
        try:
            schema = _infer_labels(label_name, profiles[label_name], benign_values, labelled)
            del profiles[label_name]
        except InputError:
            # Where labels are optional, a feature may merely have a name such as `category`.
            if labelled or label or benign_values or normalize_name(label_name) not in ("category", "target", "y"):
                raise
    reasons = {name: _find_exclusion_reason(name, profile, schema) for name, profile in profiles.items()}
    kept_names = [name for name in kept_names if name in profiles and _can_be_field(profiles[name])]
    left_out = {name: reason for name, reason in reasons.items() if reason and name not in kept_names}
    fields = tuple(_build_field(name, profile) for name, profile in profiles.items() if name not in left_out)
    if not fields:
        if not any(len(profile.cells) for profile in profiles.values()):
            raise InputError(f"{source}: the file holds no records")
        causes = format_names(f"{name or '(unnamed)'} ({reason})" for name, reason in left_out.items())
        raise InputError(f"{source}: no column can be a feature: {causes}")
    for field in fields:
        profile = profiles[field.name]
        is_large = profile.number_count + profile.text_count >= _MIN_ROWS_FOR_CORRELATION
        is_coarse = len(profile.cells) <= len(schema.classes) + 1
        if labelled and is_large and is_coarse and _separates_attacks(profile, schema):
            log.warning(
                "%s alone predicts the label. If it is a second label, remove it from the file or schema.", field.name
            )
    unlabelled_header = tuple(name for name in header if name != label_name)
    return replace(
        schema,
        name=Path(source).name,
        fields=fields,
        layouts=() if has_column_names(first_table.header) else (tuple(header), unlabelled_header),
        left_out=left_out,
        pass_through=tuple(name for name in kept_names if reasons[name]),
    )


def find_extra_columns(table: Table, schema: Schema, names: Collection[str]) -> list[str]:
    """Return the columns of `table` that `names` refer to and that are neither fields nor labels of `schema`."""
    if not names or match_columns(table, schema).missing:  # a sensor's log has no column for each field
        return []
    header = resolve_header(table, schema) or ()
    known_names = [name for field in schema.fields for name in (field.name, *field.aliases)]
    known_columns = set(_find_columns(header, [*known_names, *schema.label_columns]))
    return [name for name in _find_columns(header, names) if name and name not in known_columns]


def add_pass_through_fields(tables: Iterable[Table], schema: Schema, names: Sequence[str]) -> Schema:
    """Return `schema` with a pass-through field for each of the columns `names`, inferred from `tables`."""
    profiles = {name: ColumnProfile() for name in names}
    for table in tables:
        profile_columns([table], resolve_header(table, schema) or (), profiles, None)
    names = [name for name in names if _can_be_field(profiles[name])]
    fields = (_build_field(name, profiles[name]) for name in names)
    return replace(schema, fields=(*schema.fields, *fields), pass_through=(*schema.pass_through, *names))


def log_schema(schema: Schema) -> None:
    """Log the label, the fields and the excluded columns of an inferred `schema`."""
    log.info(
        "Inferred a schema of %d fields; --save-schema FILE writes it out to edit and give to --schema.",
        len(schema.fields),
    )
    attacks = format_names(schema.classes[1:]) or ANY_ATTACK
    log.info("  label %s: benign %s; attacks %s", schema.label_columns[0], schema.benign, attacks)
    for field in schema.fields[:200]:
        log.info("  %s: %s", field.name, _describe_field(field))
    for name, reason in schema.left_out.items():
        level = logging.WARNING if reason.startswith(_MIXED_REASON) else logging.INFO
        log.log(level, "  %s: left out (%s)", name or "(unnamed)", reason)


def _describe_field(field: Field) -> str:
    if field.is_category:
        return f"category of {format_names(field.categories, 5)}"
    text = f"{'whole number' if field.step else 'number'} from {field.low:g} to {field.high:g}, {field.scale} scale"
    markers = "".join(f" and {marker!r}" for marker in field.blank_markers)
    return text if field.blank is None else f"{text}, empty cells{markers} read as {field.blank:g}"
