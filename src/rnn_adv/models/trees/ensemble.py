"""A tree ensemble as flat arrays over the model's own features, read from Treelite."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import expit, softmax

from rnn_adv.arrays import Array
from rnn_adv.models.protocols import NotVerifiableError

type Link = Literal["identity", "sigmoid", "softmax", "isolation"]

_LINKS: dict[str, Link] = {
    "identity": "identity",
    "identity_multiclass": "identity",
    "sigmoid": "sigmoid",
    "softmax": "softmax",
    "exponential_standard_ratio": "isolation",
}
# Treelite's enumerations.
_LEAF, _NUMERICAL_TEST, _CATEGORICAL_TEST = range(3)
_LESS, _AT_MOST = 2, 3


@dataclass(frozen=True, eq=False, kw_only=True)
class TreeEnsemble:
    """The raw outputs are `bias` plus one leaf of each tree, and `link` maps them to the model's outputs.

    A node sends a float64 feature left if it is at most the threshold or, for a node in `category_sets`, if its
    code is in the set. A missing feature follows `default_left`.
    """

    roots: Array
    features: Array  # per node; -1 for a leaf
    children: Array  # (node_count, 2)
    thresholds: Array
    default_left: Array
    category_sets: dict[int, tuple[int, ...]]
    leaf_values: Array  # (leaf_count, output_count), in the order of the nodes
    bias: Array
    link: Link
    feature_dtype: type  # the model casts features to this type
    sum_dtype: type  # and accumulates leaves in this one
    output_offset: float = 0.0  # added to an isolation score
    lowest_code: float = 0.0  # the smallest feature value that is truncated to category 0
    zero_radius: float = 0.0  # features no larger in magnitude than this are read as 0
    zero_is_missing: bool = False

    def apply_link(self, raw: Array) -> Array:
        match self.link:
            case "sigmoid":
                return expit(raw)
            case "softmax":
                return softmax(raw, 1)
            case "isolation":
                return np.exp2(raw) + self.output_offset
        return raw

    def build_constraints(
        self, benign_output: int, threshold: float, are_probabilities: bool
    ) -> tuple[Array, Array, float]:
        """Return the test for no alert: `raw @ weights + offsets <= 0` in each column, one per attack output.

        The third result bounds the rounding error of the model's own arithmetic, in the units of that test.
        """
        width, rounding = len(self.bias), float(np.finfo(self.sum_dtype).eps)
        link_error = 1e-8
        if self.link in ("sigmoid", "softmax"):  # probabilities lose precision as they saturate
            link_error += 8 * rounding * (1 + math.exp(min(abs(threshold), 700))) + 1e-7 * abs(threshold)
        if self.link == "isolation":  # Treelite stores the normalizing depth in float32
            threshold, link_error = math.log2(max(threshold - self.output_offset, 1e-300)), 1e-6
        is_ratio = self.link == "identity" and are_probabilities
        # One affine function of the raw outputs for each class; its last entry is the constant.
        forms = np.eye(width, width + 1) if width > 1 else np.array([[-1.0, 1.0] if is_ratio else [0, 0], [1, 0]])
        attack_forms, benign_form = np.delete(forms, benign_output, 0), forms[benign_output]
        if is_ratio:
            tests = expit(-threshold) * attack_forms - expit(threshold) * benign_form
        else:
            tests = attack_forms - benign_form - threshold * np.eye(width + 1)[-1]
        leaf_starts = np.cumsum(self.features < 0)[self.roots] - (self.features[self.roots] < 0)
        largest_leaves = np.maximum.reduceat(np.abs(self.leaf_values), leaf_starts)
        sum_errors = rounding * (np.count_nonzero(largest_leaves, 0) + 4) * (largest_leaves.sum(0) + np.abs(self.bias))
        return tests[:, :-1].T, tests[:, -1], link_error + float(np.max(np.abs(tests[:, :-1]) @ sum_errors))


def convert_thresholds(thresholds: Array, is_strict: Array | bool, dtype: type) -> Array:
    """Return the largest float64 values that, cast to `dtype`, are below or (unless strict) at `thresholds`."""
    with np.errstate(over="ignore", invalid="ignore"):
        passing: Array = thresholds.astype(dtype)
        fails = np.where(is_strict, passing >= thresholds, passing > thresholds)
        passing = np.where(fails, np.nextafter(passing, dtype(-np.inf)), passing)
        if dtype is np.float64:
            return passing
        middle = (passing.astype(float) + np.nextafter(passing, dtype(np.inf))) / 2
        return np.where(middle.astype(dtype) == passing, middle, np.nextafter(middle, -np.inf))


def read_treelite_model(model: Any, feature_dtype: type, sum_dtype: type = np.float64) -> TreeEnsemble:
    """Convert a `treelite.Model`. Treelite does not record the two dtypes, which depend on the source library."""
    header = model.get_header_accessor()
    postprocessor, class_counts = header.get_field("postprocessor"), header.get_field("num_class")
    if postprocessor not in _LINKS:
        raise NotVerifiableError(f"its output transformation {postprocessor!r} is not supported")
    if len(class_counts) != 1:
        raise NotVerifiableError(f"it predicts {len(class_counts)} targets")
    if not model.num_tree:
        raise NotVerifiableError("it has no trees")
    link, width, class_ids = _LINKS[postprocessor], int(class_counts[0]), header.get_field("class_id")
    trees = [model.get_tree_accessor(index) for index in range(model.num_tree)]

    def join_field(name: str) -> Array:
        return np.concatenate([tree.get_field(name) for tree in trees])

    node_types, sizes = join_field("node_type"), [len(tree.get_field("node_type")) for tree in trees]
    roots, operators = np.cumsum([0, *sizes[:-1]]), join_field("cmp")
    if not np.isin(operators[node_types == _NUMERICAL_TEST], (_LESS, _AT_MOST)).all():
        raise NotVerifiableError("it has splits with an operator other than < and <=")
    children = np.column_stack([join_field("cleft"), join_field("cright")]) + np.repeat(roots, sizes)[:, None]
    is_swapped = (node_types == _CATEGORICAL_TEST) & (join_field("category_list_right_child") != 0)
    children[is_swapped] = children[is_swapped, ::-1]

    category_sets, leaf_blocks = {}, []
    for tree, root, class_id in zip(trees, roots.tolist(), class_ids, strict=True):
        types = tree.get_field("node_type")
        codes, begins, ends = (tree.get_field(f"category_list{suffix}") for suffix in ("", "_begin", "_end"))
        for node in np.flatnonzero(types == _CATEGORICAL_TEST).tolist():
            category_sets[root + node] = tuple(codes[begins[node] : ends[node]].tolist())
        if len(vectors := tree.get_field("leaf_vector")):
            begins = tree.get_field("leaf_vector_begin")[types == _LEAF].astype(np.intp)
            leaf_blocks.append(vectors[begins[:, None] + np.arange(width)].astype(float))
        else:
            leaf_blocks.append(np.outer(tree.get_field("leaf_value")[types == _LEAF], np.eye(width)[class_id]))
    leaf_values, bias = np.concatenate(leaf_blocks), np.array(header.get_field("base_scores"), float)[:width]
    if header.get_field("average_tree_output")[0]:
        leaf_values /= np.sum((class_ids[:, None] < 0) | (class_ids[:, None] == np.arange(width)), 0)
    scale = {"sigmoid": header.get_field("sigmoid_alpha")[0], "isolation": -1 / header.get_field("ratio_c")[0]}
    return TreeEnsemble(
        roots=roots,
        features=np.where(node_types == _LEAF, -1, join_field("split_index")),
        children=children,
        thresholds=convert_thresholds(join_field("threshold").astype(float), operators == _LESS, feature_dtype),
        default_left=(join_field("default_left") != 0) ^ is_swapped,
        category_sets=category_sets,
        leaf_values=leaf_values * float(scale.get(link, 1)),
        bias=bias * float(scale.get(link, 1)),
        link=link,
        feature_dtype=feature_dtype,
        sum_dtype=sum_dtype,
    )
