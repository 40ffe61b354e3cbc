"""Serialize a schema, for model files and for the TOML files that users edit."""

from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rnn_adv import files
from rnn_adv.declarations import format_validation_error, read_toml
from rnn_adv.errors import InputError
from rnn_adv.schema.schema import Schema


def _get_overrides(instance: Any) -> dict[str, Any]:
    """Return the attributes of the dataclass `instance` that differ from their defaults."""
    values = {attribute.name: (getattr(instance, attribute.name), attribute) for attribute in fields(instance)}
    return {
        name: value
        for name, (value, attribute) in values.items()
        if value != (attribute.default if attribute.default_factory is MISSING else attribute.default_factory())
    }


def serialize_schema(schema: Schema) -> dict[str, Any]:
    """Return `schema` as JSON-compatible data, without its default values."""
    return _get_overrides(schema) | {"fields": [_get_overrides(field) for field in schema.fields]}


@cache
def _build_adapter() -> TypeAdapter[Schema]:
    return TypeAdapter(Schema)


def deserialize_schema(settings: Any) -> Schema:
    """Validate `settings`, as `serialize_schema` returns them. An invalid key is an `InputError`."""
    try:
        return _build_adapter().validate_python(settings)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def save_schema(schema: Schema, path: files.PathLike) -> None:
    """Write `schema` to `path` as TOML, atomically."""
    import tomli_w

    files.write_atomic(path, tomli_w.dumps(serialize_schema(schema)))


def load_schema(path: files.PathLike) -> Schema:
    """Read the TOML file at `path`, and validate its fields, rules and formulas."""
    settings = read_toml(path)
    try:
        schema = deserialize_schema(settings)
        schema.parse_conditions(schema.rules)
        schema.parse_formulas(schema.derived)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return schema
