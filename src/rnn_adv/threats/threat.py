"""Threats as data."""

import logging
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic import Field as Setting

from rnn_adv.datasets.flows import upgrade_realistic_threat
from rnn_adv.declarations import format_validation_error, read_toml
from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.files import PathLike
from rnn_adv.schema import Field, Schema
from rnn_adv.schema.expressions import Term
from rnn_adv.schema.fields import normalize_category

Norm = Literal["l0", "l2", "linf"]
BUILT_IN = ("realistic", "sparse", "paper")
_STRICT = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class FieldConstraint(BaseModel):
    """How one field may change. All limits apply at once; keeping the recorded value is always allowed."""

    model_config = _STRICT

    direction: Literal["free", "raise", "lower", "fixed"] = "free"
    min: float | None = None
    max: float | None = None
    by: float | None = Setting(default=None, ge=0)  # at most this far, in the field's unit
    factor: float | None = Setting(default=None, ge=1)  # at most this many times larger or smaller
    share: float | None = Setting(
        default=None, ge=0, le=1
    )  # at most this share of the way to an end of the field's range
    whole: bool = False
    switch: tuple[str, ...] | dict[str, tuple[str, ...]] | None = None  # new categories: for all, or by current one

    @model_validator(mode="before")
    @classmethod
    def _parse_direction(cls, value: Any) -> Any:
        return {"direction": value.strip().lower()} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g})")
        if self.direction == "fixed" and (self.has_amounts or self.switch is not None):
            raise ValueError("a fixed field cannot have limits or switches")
        return self

    @property
    def has_amounts(self) -> bool:
        return any(limit is not None for limit in (self.min, self.max, self.by, self.factor, self.share))

    def get_allowed_categories(self, current: str, known: tuple[str, ...]) -> set[str]:
        """Return the normalized names of the categories that `current` may become."""
        if self.direction == "fixed":
            return set()
        if isinstance(self.switch, dict):
            by_key = {normalize_category(name): options for name, options in self.switch.items()}
            return set(map(normalize_category, by_key.get(normalize_category(current), ())))
        return set(map(normalize_category, known if self.switch is None else self.switch))

    @property
    def allows_change(self) -> bool:
        has_no_room = self.by == 0 or self.factor == 1 or self.share == 0
        options = self.switch.values() if isinstance(self.switch, dict) else [self.switch]
        return self.direction != "fixed" and not has_no_room and any(names != () for names in options)

    def check_schema(self, field: Field, allows_unknown_categories: bool = False) -> None:
        if field.is_category:
            if self.direction in ("raise", "lower") or self.has_amounts:
                raise InputError(f"{field.name} is a category: it can be 'fixed', 'free' or have a switch list")
            by_current = self.switch if isinstance(self.switch, dict) else {}
            names = [*(self.switch or ()), *(name for options in by_current.values() for name in options)]
            known = set(map(normalize_category, field.categories))
            for name in names:
                if normalize_category(name) not in known and not allows_unknown_categories:
                    raise build_unknown_name_error(f"category of {field.name}", name, field.categories)
        elif self.switch is not None:
            raise InputError(f"{field.name} is a number, so it cannot switch categories")
        elif (self.min is not None and self.min > field.high) or (self.max is not None and self.max < field.low):
            raise InputError(f"the limits of {field.name} lie outside its range of {field.low:g} to {field.high:g}")


FIXED, FREE = FieldConstraint(direction="fixed"), FieldConstraint()


class Threat(BaseModel):
    """What the attacker may do to a record. See docs/threats.md for the same keys in a TOML file."""

    model_config = _STRICT

    name: str = "custom"
    fields: dict[str, FieldConstraint] = {}
    others: FieldConstraint = FIXED  # numeric fields not named; categories not named are fixed
    classes: dict[str, dict[str, FieldConstraint]] = {}  # entries that replace those of `fields` for one attack class
    derived: dict[str, str] = {}
    relations: tuple[str, ...] = ()
    schema_rules: bool = True  # whether the schema's own relations and derived fields apply too
    norm: Norm = "l0"
    budget: float | None = Setting(default=None, ge=0)  # fields for l0, encoded units otherwise; None for no limit
    encoded: bool = False  # attack the model's inputs, with each one-hot input a free number

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None
        if self.norm == "l0" and self.budget is not None and not self.budget.is_integer():
            raise InputError(f"an l0 budget counts fields, so it cannot be {self.budget:g}")

    @classmethod
    def paper(cls, budget: float | None = 9, norm: Norm = "l0") -> Threat:
        """Any encoded input to any value in [0, 1]. The results are not valid records."""
        return cls(name="paper", others=FREE, schema_rules=False, encoded=True, norm=norm, budget=budget)

    @classmethod
    def sparse(cls, budget: float | None = 3) -> Threat:
        """Any `budget` numeric fields to any value of their type and range, relations ignored."""
        return cls(name="sparse", others=FREE, schema_rules=False, budget=budget)

    @classmethod
    def realistic(cls, schema: Schema, budget: float | None = None) -> Threat:
        """Pad, delay, slow down and add decoys, as the schema declares."""
        if schema.realistic is None:
            raise InputError(f"schema {schema.name!r} declares no realistic threat; use 'sparse' or a threat file")
        return cls(**{**upgrade_realistic_threat(schema.realistic), "name": "realistic"}).with_budget(budget)

    @classmethod
    def load(cls, path: PathLike) -> Threat:
        settings = read_toml(path)
        try:
            return cls(**{"name": Path(path).name, **settings})
        except (InputError, TypeError) as error:
            raise InputError(f"{path}: {error}") from None

    def with_budget(self, budget: float | None, norm: Norm | None = None) -> Threat:
        """Return this threat with another budget or norm; None keeps the current one."""
        if norm not in (None, self.norm) and budget is None:
            raise InputError(f"the {norm} norm needs a budget")
        return Threat(**{**dict(self), "norm": norm or self.norm, "budget": self.budget if budget is None else budget})

    def get_constraint(self, field: Field, attack_class: str | None = None) -> FieldConstraint:
        default = self.fields.get(field.name, FIXED if field.is_category else self.others)
        return self.classes.get(attack_class or "", {}).get(field.name, default)

    def parse_rules(self, schema: Schema) -> dict[str, Term]:
        return schema.parse_conditions((*(schema.rules if self.schema_rules else ()), *self.relations))

    def parse_formulas(self, schema: Schema) -> dict[str, Term]:
        return schema.parse_formulas({**(schema.derived if self.schema_rules else {}), **self.derived})

    def list_free_fields(self, schema: Schema) -> list[str]:
        """Return the fields that the attacker may set for some class. Derived fields are not among them."""
        derived = self.parse_formulas(schema)
        return [
            field.name
            for field in schema.fields
            if field.name not in derived
            and any(self.get_constraint(field, name).allows_change for name in (None, *self.classes))
        ]

    def check_schema(self, schema: Schema) -> Self:
        """Refuse names that `schema` lacks, limits that contradict it, and a threat that frees no field."""
        try:
            self.parse_rules(schema)
            derived = self.parse_formulas(schema)
            for name in self.classes:
                if name not in schema.classes and self.name != "realistic":
                    raise build_unknown_name_error("class", name, schema.classes)
            for constraints in (self.fields, *self.classes.values()):
                for name, constraint in constraints.items():
                    if name not in schema.fields_by_name:
                        raise build_unknown_name_error("field", name, schema.names)
                    if name in derived:
                        raise InputError(f"{name} is derived from other fields, so it cannot have limits of its own")
                    constraint.check_schema(schema.fields_by_name[name], self.name == "realistic")
            if not self.list_free_fields(schema):
                raise InputError(
                    f"it frees no field of {schema.name}, so nothing could change; "
                    "name the fields that may change under [fields], or set others"
                )
        except InputError as error:
            raise InputError(f"threat {self.name}: {error}") from None
        return self


def resolve_threat(
    threat: Threat | PathLike | None, schema: Schema, budget: float | None = None, norm: Norm | None = None
) -> Threat:
    """Return `threat`, the built-in threat of that name, or the threat in that file, with `budget` and `norm`.

    None is `realistic` if `schema` declares it, and otherwise `sparse`. Pass-through fields are fixed unless named.
    """
    if threat is None:
        threat = "realistic" if schema.realistic is not None else _build_default_threat(schema)
    if isinstance(threat, str) and threat in BUILT_IN:
        threat = Threat.realistic(schema) if threat == "realistic" else getattr(Threat, threat)()
    if not isinstance(threat, Threat):
        if not Path(threat).suffix and not Path(threat).exists():
            raise build_unknown_name_error("threat", str(threat), BUILT_IN)
        threat = Threat.load(threat)
    if schema.pass_through:
        threat = threat.model_copy(update={"fields": dict.fromkeys(schema.pass_through, FIXED) | threat.fields})
    return threat.with_budget(budget, norm)


def _build_default_threat(schema: Schema) -> Threat:
    """Return `sparse`, which frees the categories too if `schema` has no numeric field."""
    logging.getLogger(__name__).info("This schema declares no realistic threat, so the threat is 'sparse'.")
    fields = [field for field in schema.fields if field.name not in schema.pass_through]
    if not all(field.is_category for field in fields):
        return Threat.sparse()
    return Threat.sparse().model_copy(update={"fields": {field.name: FREE for field in fields}})
