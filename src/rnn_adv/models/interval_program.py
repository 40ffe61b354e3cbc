"""Interval arithmetic for relations and derived fields, as a compiled register machine over boxes in raw units.

Each instruction writes one register. A number is the pair (low, high), and a condition is (surely, possibly) as
0 or 1. Rounding to nearest is monotone, so the ends also hold for every float64 result inside the box. A range
that may contain NaN is the whole line; operands that are single points give the exact result, NaN included.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rnn_adv.arrays import Array
from rnn_adv.compute.jit import compile_subroutine, compile_unmanaged_kernel
from rnn_adv.encoding import Encoder
from rnn_adv.schema import Schema
from rnn_adv.schema.expressions import TOLERANCE, Term
from rnn_adv.schema.fields import normalize_category

MAX_MAGNITUDE = 1e37  # no changed value exceeds this, even if its field is unbounded

_OPCODES = (
    "number", "field", "old", "is", "distance", "not", "and", "or", "where", "floor", "round",
    "<", "<=", "+", "-", "*", "/", "min", "max",
)  # fmt: skip
(
    _NUMBER, _FIELD, _OLD, _IS, _DISTANCE, _NOT, _AND, _OR, _WHERE, _FLOOR, _ROUND,
    _LESS, _AT_MOST, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MIN, _MAX,
) = range(len(_OPCODES))  # fmt: skip


class IntervalProgram(NamedTuple):
    """Statements in evaluation order: the formulas of derived fields, then the rules."""

    instructions: Array  # (instruction_count, 4): opcode and three operands
    constants: Array  # literals and lookup tables
    statements: Array  # (statement_count, 3): first instruction, end instruction, derived column or -1 for a rule
    operands: Array  # (statement_count, field_count): the fields that a statement reads
    dependencies: Array  # like `operands`, with the sources of derived operands and the derived column itself
    field_limits: Array  # (field_count, 4): low, high, step, and the value that replaces NaN

    def select_statements(self, mask: Array) -> IntervalProgram:
        """Return the program of the statements in `mask`, which must include the formulas that they use."""
        return self._replace(
            statements=self.statements[mask], operands=self.operands[mask], dependencies=self.dependencies[mask]
        )


@lru_cache(maxsize=1024)
def get_member_mask(options: frozenset[str], categories: tuple[str, ...]) -> Array:
    """Return, for each of `categories`, whether it is among the normalized `options`. Callers must not modify it."""
    return np.array([normalize_category(name) in options for name in categories], bool)


class _Assembler:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.instructions: list[tuple[int, ...]] = []
        self.constants: list[float] = []

    def emit_instruction(self, opcode: int, first: int = 0, second: int = 0, third: int = 0) -> int:
        self.instructions.append((opcode, first, second, third))
        return len(self.instructions) - 1

    def store_constants(self, values: Sequence[float] | Array) -> int:
        self.constants.extend(values)
        return len(self.constants) - len(values)

    def emit_term(self, term: Term) -> int:
        """Emit the instructions of `term`, and return the register of its result."""
        if term.kind == "number":
            return self.emit_instruction(_NUMBER, self.store_constants([term.number]))
        if term.kind == "is":
            is_member = get_member_mask(term.options, self.schema.fields_by_name[term.field].categories)
            prefix_counts = self.store_constants(np.cumsum([0, *is_member]))
            return self.emit_instruction(_IS, self.schema.field_index[term.field], prefix_counts)
        if term.field:
            return self.emit_instruction(_OPCODES.index(term.kind), self.schema.field_index[term.field])
        registers = [self.emit_term(part) for part in term.parts]
        if term.kind in (">", ">="):
            return self.emit_instruction(_OPCODES.index(term.kind.replace(">", "<")), *registers[::-1])
        if term.kind in ("==", "!="):
            sides = [self.emit_instruction(_AT_MOST, *order) for order in (registers, registers[::-1])]
            equal = self.emit_instruction(_AND, *sides)
            return equal if term.kind == "==" else self.emit_instruction(_NOT, equal)
        while term.kind in ("and", "or") and len(registers) > 2:
            registers[-2:] = [self.emit_instruction(_OPCODES.index(term.kind), *registers[-2:])]
        return self.emit_instruction(_OPCODES.index(term.kind), *registers)

    def emit_radius_check(self, encoder: Encoder, columns: Array, radius: float) -> None:
        total = self.emit_term(Term("number"))
        for column in columns.tolist():
            used = np.isfinite(encoder.knots[column])
            if self.schema.is_category[column]:
                table, size = -1, int(encoder.input_counts[column])
            else:
                table = self.store_constants([*encoder.knots[column, used], *encoder.levels[column, used]])
                size = int(used.sum())
            total = self.emit_instruction(_ADD, total, self.emit_instruction(_DISTANCE, column, table, size))
        self.emit_instruction(_AT_MOST, total, self.emit_term(Term("number", number=radius**2)))


def assemble_program(
    schema: Schema,
    formulas: Mapping[int, Term],
    rules: Sequence[Term],
    ball: tuple[Encoder, Array, float] | None = None,
) -> IntervalProgram:
    """Compile `formulas` (by column) and `rules`.

    `ball` adds a last rule: the encoder, the columns that count, and the largest encoded L2 distance from the start.
    """
    assembler, statements = _Assembler(schema), []
    operands = np.zeros((len(formulas) + len(rules) + (ball is not None), len(schema.fields)), bool)
    for index, (column, term) in enumerate([*formulas.items(), *((-1, rule) for rule in rules)]):
        first = len(assembler.instructions)
        statements.append((first, assembler.emit_term(term) + 1, column))
        operands[index, [schema.field_index[name] for name in term.fields]] = True
    if ball is not None:
        first = len(assembler.instructions)
        assembler.emit_radius_check(*ball)
        statements.append((first, len(assembler.instructions), -1))
        operands[-1, ball[1]] = True
    dependencies = operands.copy()
    for index, column in enumerate(formulas):
        dependencies[index, column] = True
        dependencies[operands[:, column]] |= dependencies[index]
    limits = []
    for field, step in zip(schema.fields, schema.steps, strict=True):
        low = max(field.low, -MAX_MAGNITUDE)
        limits.append((low, field.high, step, low if field.blank is None else field.blank))
    return IntervalProgram(
        np.array(assembler.instructions, np.int64).reshape(-1, 4),
        np.array(assembler.constants, float),
        np.array(statements, np.int64).reshape(-1, 3),
        operands,
        dependencies,
        np.array(limits, float),
    )


@compile_subroutine
def _apply_arithmetic(opcode: int, left: float, right: float) -> float:
    if opcode == _ADD:
        return left + right
    if opcode == _SUBTRACT:
        return left - right
    if opcode == _MULTIPLY:
        return left * right
    if opcode == _DIVIDE:
        return left / right
    return np.fmin(left, right) if opcode == _MIN else np.fmax(left, right)


@compile_subroutine
def _apply_binary(
    opcode: int, a_low: float, a_high: float, b_low: float, b_high: float, is_point: bool
) -> tuple[float, float]:
    may_be_nan = (a_low == -np.inf and a_high == np.inf) or (b_low == -np.inf and b_high == np.inf)
    if opcode == _LESS:
        return np.float64(a_high < b_low and not may_be_nan), np.float64(a_low < b_high or may_be_nan)
    if opcode == _AT_MOST:
        surely = a_high <= b_low + TOLERANCE * max(1.0, abs(b_low)) and not may_be_nan
        return np.float64(surely), np.float64(a_low <= b_high + TOLERANCE * max(1.0, abs(b_high)) or may_be_nan)
    low = high = _apply_arithmetic(opcode, a_low, b_low)
    # A divisor of zero that comes from a range, as in round(x), may have either sign.
    if not a_low < a_high and not b_low < b_high and (is_point or opcode != _DIVIDE or b_low != 0):
        return low, high
    for left, right in ((a_low, b_low), (a_low, b_high), (a_high, b_low), (a_high, b_high)):
        corner = _apply_arithmetic(opcode, left, right)
        low, high, may_be_nan = min(low, corner), max(high, corner), may_be_nan or np.isnan(corner)
    if opcode == _MULTIPLY:  # zero times infinity may lie inside the box
        may_be_nan |= (a_low <= 0 <= a_high or b_low <= 0 <= b_high) and (np.isinf(low) or np.isinf(high))
    if may_be_nan or (opcode == _DIVIDE and b_low <= 0 <= b_high):
        return -np.inf, np.inf
    return low, high


@compile_subroutine
def _encode_value(constants: Array, table: int, size: int, value: float) -> float:
    raw, knot = min(max(np.float64(np.float32(value)), constants[table]), constants[table + size - 1]), table
    while knot < table + size - 2 and constants[knot + 1] < raw:
        knot += 1
    share = (raw - constants[knot]) / (constants[knot + 1] - constants[knot])
    return np.float64(np.float32(constants[knot + size] * (1 - share) + constants[knot + size + 1] * share))


@compile_subroutine
def _evaluate_statement(
    instructions: Array, constants: Array, first: int, end: int, box: Array, start: Array, registers: Array
) -> tuple[float, float]:
    low, high, is_point = 0.0, 0.0, np.bool_(True)
    for index in range(first, end):
        opcode, a, b, c = instructions[index, 0], instructions[index, 1], instructions[index, 2], instructions[index, 3]
        if opcode == _NUMBER:
            low = high = constants[a]
        elif opcode == _FIELD:
            low, high = box[0, a], box[1, a]
            is_point &= low == high
        elif opcode == _OLD:
            low = high = start[a]
        elif opcode == _IS:
            is_point &= box[0, a] == box[1, a]
            member_count = constants[b + int(box[1, a]) + 1] - constants[b + int(box[0, a])]
            low, high = np.float64(member_count > box[1, a] - box[0, a]), np.float64(member_count > 0)
        elif opcode == _DISTANCE:  # the smallest squared distance; only its lower end is used
            nearest = min(max(start[a], box[0, a]), box[1, a])
            if nearest == start[a]:
                low = 0.0
            elif b < 0:  # categories from code `c` on set no input
                low = np.float64(start[a] < c) + np.float64(box[1, a] < c)
            else:
                low = (_encode_value(constants, b, c, nearest) - _encode_value(constants, b, c, start[a])) ** 2
            high = low
        elif opcode == _NOT:
            low, high = 1 - registers[a, 1], 1 - registers[a, 0]
        elif opcode == _AND:
            low, high = min(registers[a, 0], registers[b, 0]), min(registers[a, 1], registers[b, 1])
        elif opcode == _OR:
            low, high = max(registers[a, 0], registers[b, 0]), max(registers[a, 1], registers[b, 1])
        elif opcode == _WHERE:
            if registers[a, 0] == registers[a, 1]:
                chosen = b if registers[a, 0] else c
                low, high = registers[chosen, 0], registers[chosen, 1]
            elif np.isnan(registers[b, 0]) or np.isnan(registers[c, 0]):
                low, high = -np.inf, np.inf
            else:
                low, high = min(registers[b, 0], registers[c, 0]), max(registers[b, 1], registers[c, 1])
        elif opcode == _FLOOR:
            low, high = np.floor(registers[a, 0]), np.floor(registers[a, 1])
        elif opcode == _ROUND:
            low, high = np.rint(registers[a, 0]), np.rint(registers[a, 1])
        else:
            low, high = _apply_binary(
                opcode, registers[a, 0], registers[a, 1], registers[b, 0], registers[b, 1], is_point
            )
        registers[index, 0], registers[index, 1] = low, high
    return low, high


@compile_subroutine
def _clamp_result(value: float, field_limits: Array, column: int, tie_direction: float) -> float:
    """Return a formula's result as a value of its field. A rounding tie goes toward `tie_direction`."""
    step = field_limits[column, 2]
    value = min(max(field_limits[column, 3] if np.isnan(value) else value, -MAX_MAGNITUDE), MAX_MAGNITUDE)
    if step:
        value += tie_direction * 3 * TOLERANCE * max(abs(value), 1.0, step)
        value = np.rint(value * (1 / step)) / (1 / step)
    return min(max(value, field_limits[column, 0]), field_limits[column, 1])


@compile_subroutine
def run_statement(
    program: IntervalProgram, index: int, box: Array, start: Array, registers: Array, collapse: bool
) -> bool:
    """Return False if no point of `box`, of shape (2, field_count), satisfies statement `index`.

    A formula intersects its column of `box` with the formula's range; with `collapse`, it keeps only one value.
    """
    first, end, column = program.statements[index, 0], program.statements[index, 1], program.statements[index, 2]
    low, high = _evaluate_statement(program.instructions, program.constants, first, end, box, start, registers)
    if column < 0:
        return high > 0
    # A derived field keeps its recorded value until an operand changes.
    may_stay = must_stay = True
    for field in range(len(start)):
        if program.operands[index, field]:
            may_stay &= box[0, field] <= start[field] <= box[1, field]
            must_stay &= box[0, field] == start[field] == box[1, field]
    exact = _clamp_result(low, program.field_limits, column, 0.0)
    low = _clamp_result(low, program.field_limits, column, -1.0)
    high = _clamp_result(high, program.field_limits, column, 1.0)
    if must_stay:
        low = high = start[column]
    elif may_stay:
        low, high = min(low, start[column]), max(high, start[column])
    low, high = max(low, box[0, column]), min(high, box[1, column])
    if collapse and low <= high:
        low = high = min(max(exact, low), high)
    box[0, column], box[1, column] = low, high
    return low <= high


def propagate_boxes(program: IntervalProgram, low: Array, high: Array, start: Array) -> Array:
    """Write the ranges of derived fields into `low` and `high`, of shape (box_count, field_count).

    Return, with shape (box_count, statement_count), False where no point of a box satisfies a statement.
    """
    is_possible = np.empty((len(low), len(program.statements)), bool)
    box, registers = np.empty((2, low.shape[1])), np.empty((len(program.instructions), 2))
    _propagate_boxes(program, low, high, start, box, registers, is_possible)
    return is_possible


@compile_unmanaged_kernel
def _propagate_boxes(
    program: IntervalProgram, low: Array, high: Array, start: Array, box: Array, registers: Array, is_possible: Array
) -> None:
    for row in range(len(low)):
        for field in range(low.shape[1]):
            box[0, field], box[1, field] = low[row, field], high[row, field]
        for index in range(len(program.statements)):
            column = program.statements[index, 2]
            if column >= 0:
                box[0, column], box[1, column] = -np.inf, np.inf
            is_possible[row, index] = run_statement(program, index, box, start[row], registers, np.bool_(False))
            if column >= 0:
                low[row, column], high[row, column] = box[0, column], box[1, column]
