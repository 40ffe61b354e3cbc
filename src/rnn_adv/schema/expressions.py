"""The expression language of rules and derived fields. It has Python's syntax, and is parsed but never executed."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rnn_adv.errors import InputError, build_unknown_name_error
from rnn_adv.schema.fields import Field, normalize_category

MAX_LENGTH = 2000
MAX_DEPTH = 60
# The rounding tolerance of comparisons, relative to the larger of 1 and the right side.
TOLERANCE = 1e-9
FUNCTIONS = {"min": 2, "max": 2, "floor": 1, "round": 1, "where": 3}

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.And: "and", ast.Or: "or",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip


@dataclass(frozen=True)
class Term:
    """`number`, `field`, `old` (a field before the attack), `is` (a category among `options`), or an operation."""

    kind: str
    parts: tuple[Term, ...] = ()
    number: float = 0.0
    field: str = ""
    options: frozenset[str] = frozenset()

    @cached_property
    def fields(self) -> frozenset[str]:
        """The names of the fields that this term depends on, except through `old`."""
        referenced = [self.field] if self.kind in ("field", "is") else []
        return frozenset(referenced).union(*(part.fields for part in self.parts))

    @property
    def is_condition(self) -> bool:
        return self.kind in ("is", "and", "or", "not", "<", "<=", ">", ">=", "==", "!=")


def parse_expression(text: str, fields: Mapping[str, Field], *, condition: bool) -> Term:
    """Parse `text` as a rule if `condition` is true, else as a formula. Backticks quote a name in `fields`."""
    quoted: dict[str, str] = {}

    def replace_quoted_name(match: re.Match[str]) -> str:
        quoted[name := f"_quoted{len(quoted)}_"] = match[1]
        return name

    try:
        if len(text) > MAX_LENGTH:
            raise InputError(f"longer than {MAX_LENGTH} characters")
        tree = ast.parse(re.sub(r"`([^`]*)`", replace_quoted_name, text).strip(), mode="eval").body
        return _Parser(fields, quoted).parse_typed(tree, condition, 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        raise InputError(f"in {text[:80]!r}: {getattr(error, 'msg', error)}") from None


@dataclass
class _Parser:
    fields: Mapping[str, Field]
    quoted: dict[str, str]

    def parse_typed(self, node: ast.expr, condition: bool, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise InputError(f"nested more than {MAX_DEPTH} deep")
        term = self.parse_term(node, depth + 1)
        if term.is_condition != condition:
            raise InputError(f"{ast.unparse(node)!r} must be a {'comparison' if condition else 'number'}")
        return term

    def resolve_field(self, node: ast.Name) -> Field:
        name = self.quoted.get(node.id, node.id)
        if name not in self.fields:
            raise build_unknown_name_error("field", name, self.fields)
        return self.fields[name]

    def is_category(self, node: ast.Name) -> bool:
        return self.resolve_field(node).is_category

    def parse_term(self, node: ast.expr, depth: int) -> Term:
        match node:
            case ast.Constant(value=int() | float() as number):
                return Term("number", number=float(number))
            case ast.Name() if not self.is_category(node):
                return Term("field", field=self.resolve_field(node).name)
            case ast.UnaryOp(op=ast.USub()):
                return Term("-", (Term("number"), self.parse_typed(node.operand, False, depth)))
            case ast.UnaryOp(op=ast.Not()):
                return Term("not", (self.parse_typed(node.operand, True, depth),))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                operands = (self.parse_typed(node.left, False, depth), self.parse_typed(node.right, False, depth))
                return Term(_OPERATORS[type(node.op)], operands)
            case ast.BoolOp():
                return Term(
                    _OPERATORS[type(node.op)], tuple(self.parse_typed(value, True, depth) for value in node.values)
                )
            case ast.Compare(left=ast.Name() as name, ops=[op], comparators=[right]) if self.is_category(name):
                return self.parse_membership(self.resolve_field(name), op, right)
            case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
                values = [self.parse_typed(side, False, depth) for side in (node.left, *node.comparators)]
                pairs = zip(node.ops, pairwise(values), strict=True)
                comparisons = [Term(_OPERATORS[type(op)], operands) for op, operands in pairs]
                return comparisons[0] if len(comparisons) == 1 else Term("and", tuple(comparisons))
            case ast.Call(func=ast.Name(id="old"), args=[ast.Name() as name], keywords=[]):
                return Term("old", field=self.parse_typed(name, False, depth).field)
            case ast.Call(func=ast.Name(id=function), keywords=[]) if FUNCTIONS.get(function) == len(node.args):
                parts = (
                    self.parse_typed(arg, function == "where" and i == 0, depth) for i, arg in enumerate(node.args)
                )
                return Term(function, tuple(parts))
        raise InputError(f"{ast.unparse(node)[:60]!r} is not supported here")

    def parse_membership(self, field: Field, op: ast.cmpop, right: ast.expr) -> Term:
        items = right.elts if isinstance(right, ast.Tuple | ast.List | ast.Set) else [right]
        options = frozenset(normalize_category(str(item.value)) for item in items if isinstance(item, ast.Constant))
        if not all(isinstance(item, ast.Constant) for item in items) or not isinstance(
            op, ast.Eq | ast.NotEq | ast.In | ast.NotIn
        ):
            raise InputError(f"compare the category {field.name!r} with quoted values, by ==, !=, in or not in")
        term = Term("is", field=field.name, options=options)
        return term if isinstance(op, ast.Eq | ast.In) else Term("not", (term,))
