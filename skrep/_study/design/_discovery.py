"""Set what the rows show beside what a user declares: copies and memory.

Only exact copies and a plain series change a design. Any other sign of dependence is a
guess, which gets a second, cautious design.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core._types import Array, Rows
from ..._inputs._arrays import as_rows
from ..._inputs._layers import Layers
from ..._inputs._targets import Target
from ._autocorrelation import (
    sample_layer,
)
from ._copies import (
    MAX_SET_SHARE,
    MIN_COPIED_SHARE,
    are_types,
    find_copies,
    share_across,
    targets_go_with,
    without_class_points,
)
from ._design import Design, declared_design
from ._near_copies import find_near_copies
from ._order import Order, order_of_likeness, order_of_means, order_of_probes
from ._shared_items import repeated_pattern, shows_shared_items

Sides: TypeAlias = tuple[Sequence[Rows], Sequence[Rows]]

# Under this share of copies, a probe gains at most as many points of accuracy from
# them.
MIN_GROUPED_SHARE = 0.01

ABOUT_ORDER = (
    "Does the order of the rows mean anything? If not, pass order=False. If it is that "
    "of time, pass order=True. If subjects or sources come in turn, pass them as "
    "groups=."
)
ABOUT_NEAR_COPIES = (
    "Are the rows that nearly repeat each other versions of one item? If so, pass the "
    "items as groups=. If not, pass groups=np.arange({n_rows})."
)
ABOUT_COPIES = (
    "Some rows repeat. Must a finding also hold for rows that are new? If so, pass an "
    "id for each distinct row as groups=. probe_layers also takes it as one more "
    "factor of them, or as types= if rows repeat by nature, as words do."
)


class Designs(NamedTuple):
    """The design that gives a study's scores, and any other that claims must pass."""

    declared: Design
    cautious: Design | None = None


class Repeats(NamedTuple):
    """Rows that may be versions of one item."""

    codes: Array
    are_near: bool = False


def _designs(design: Design, order: Order | None, repeats: Repeats | None) -> Designs:
    """Return a study's designs, given what its rows show."""
    declared = cautious = design
    questions = []
    if order is not None and order.is_plain:
        declared = order.design
    elif order is not None:
        cautious = order.design
        questions.append(ABOUT_ORDER)
    # The runs of a series could not keep copies together.
    if repeats is not None and cautious.series is None:
        declared = replace(declared, may_part_copies=True)
        cautious = replace(
            cautious.with_copies(repeats.codes),
            may_part_copies=True,
            are_copies_near=repeats.are_near,
        )
        question = ABOUT_NEAR_COPIES if repeats.are_near else ABOUT_COPIES
        questions.append(question.format(n_rows=design.n_rows))
    if not questions:
        return Designs(declared)
    return Designs(declared, replace(cautious, question=" ".join(questions)))


def _discover(
    design: Design,
    repeats: Repeats | None,
    order_of: Callable[[Design], Order | None],
    near_copies: Callable[[], Repeats | None],
) -> Designs:
    """Return a study's designs, given the searches for its order and near copies."""
    order = order_of(design)
    if repeats is not None or design.declared or (order and order.is_plain):
        return _designs(design, order, repeats)
    repeats = near_copies()
    # Neighbours in a series are like near copies too, but those leave memory over.
    is_series = order is not None and order.design.series is not None
    if repeats and is_series and order_of(design.with_copies(repeats.codes)) is None:
        order = None
    return _designs(design, order, repeats)


def with_exact_copies(
    design: Design, copies: Array | None
) -> tuple[Design, Repeats | None]:
    """Return the design that groups some copies, or else the doubt that they raise."""
    if copies is None:
        return design, None
    if not design.declared:
        return design.with_copies(copies), None
    are_many = all(
        share_across(copies, groups) >= MIN_COPIED_SHARE for groups in design.declared
    )
    return design, Repeats(copies) if are_many else None


def designs_of_probes(
    layers: Layers | Sequence[Rows],
    targets: Sequence[Target],
    groups: Any,
    order: Any,
    *,
    types: Array | None = None,
    domains: Array | None = None,
    given: Rows | None = None,
    may_cross: bool = True,
) -> Designs:
    """Return the designs for reading some targets from some layers.

    Named layers are a user's, and a list holds checked ones. Rows of one of the `types`
    repeat by nature. A layer may hold a target in another way in each of the `domains`.
    Those, and any `given` columns, may hide a target's memory.
    """
    n_rows = len(targets[0].values)
    design = declared_design(n_rows, groups, order, may_cross=may_cross)
    glances = _Glances(layers, n_rows)

    def worth_grouping(copies: Array | None) -> Array | None:
        copies = without_class_points(copies, targets)
        if copies is None or (types is not None and are_types(copies, types)):
            return None
        return copies if _are_worth_grouping(copies) else None

    repeats = None
    # A group for each row says that the user wants folds which part the copies.
    if design.n_groups != n_rows:
        copies = worth_grouping(find_copies(glances))
        design, repeats = with_exact_copies(design, copies)
        # The rows of a layer of embeddings repeat, although the inputs differ.
        if len(layers) > 1 and any(target.repeats for target in targets):
            of_first = worth_grouping(find_copies([glances[0]]))
            if of_first is not None and _leak(of_first, design, targets):
                repeats = Repeats(of_first)
    design = _with_shared_items(design, glances, targets)

    def near_copies() -> Repeats | None:
        for end in sorted({0, len(layers) - 1}):
            codes = worth_grouping(find_near_copies(glances[end], design.groups))
            if codes is not None and _leak(codes, design, targets):
                return Repeats(codes, are_near=True)
        return None

    def order_of(design: Design) -> Order | None:
        return order_of_probes(design, glances, targets, domains, given)

    return _discover(design, repeats, order_of, near_copies)


def designs_of_likeness(
    as_given: Sides, compared: Sides, groups: Any, order: Any
) -> Designs:
    """Return the designs for comparing the layers of one side with the other's.

    What is compared may be the residuals of the layers that were given.
    """
    design = declared_design(compared[0][0].shape[0], groups, order, may_cross=False)
    copies = _copies_of_sides(*as_given)
    if copies is not None and design.declared and not _are_worth_grouping(copies):
        copies = None  # beside groups, a few large sets are categories or dead rows
    design, repeats = with_exact_copies(design, copies)
    few, many = sorted(compared, key=len)
    return _discover(
        design,
        repeats,
        partial(order_of_likeness, few=few, many=many),
        partial(_near_copies_of_sides, design, *compared),
    )


def designs_of_means(design: Design, repeats: Repeats | None, values: Array) -> Designs:
    """Return the designs for the means of some columns, such as edits' effects."""
    return _designs(design, order_of_means(design, values), repeats)


class _Glances(Sequence[Rows]):
    """A study's layers, loaded one at a time, and not yet fully checked."""

    def __init__(self, layers: Layers | Sequence[Rows], n_rows: int) -> None:
        self._layers = layers
        self._n_rows = n_rows
        self._latest: dict[str, Rows] = {}

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(self._layers, Layers):
            return self._layers[index]
        name = list(self._layers)[index]
        if name not in self._latest:
            self._latest.clear()
            label = f"Layer {name!r}"
            self._latest[name] = as_rows(self._layers[name], label, self._n_rows)
        return self._latest[name]


def _are_worth_grouping(copies: Array) -> bool:
    sizes = np.bincount(copies)
    are_many = len(sizes) <= (1 - MIN_GROUPED_SHARE) * len(copies)
    return bool(are_many and sizes.max() <= MAX_SET_SHARE * len(copies))


def _leak(copies: Array, design: Design, targets: Sequence[Target]) -> bool:
    """Tell whether a design parts many copies, and their targets go together."""
    shares = [share_across(copies, units) for units in design.units]
    return min(shares) >= MIN_COPIED_SHARE and targets_go_with(copies, targets)


def _near_copies_of_sides(
    design: Design, first: Sequence[Rows], second: Sequence[Rows]
) -> Repeats | None:
    """Return the near copies of one side, if they are alike on the other side too."""
    for own, other in [(first, second), (second, first)][: 1 + (first is not second)]:
        codes = find_near_copies(own[-1], design.groups)
        if codes is not None and _are_worth_grouping(codes):
            sample = sample_layer(other[-1], np.arange(design.n_rows)[None], 8)[0]
            if sample.size and _leak(codes, design, [Target("", sample, None)]):
                return Repeats(codes, are_near=True)
    return None


def _with_shared_items(
    design: Design, layers: Sequence[Rows], targets: Sequence[Target]
) -> Design:
    """Return the design that names the targets whose groups seem to share items."""
    if len(design.declared) != 1 or design.has_declared_items:
        return design
    patterns = (repeated_pattern(target, design.declared[0]) for target in targets)
    names = [
        pattern.target.name
        for pattern in filter(None, patterns)
        if any(shows_shared_items(layer, pattern) for layer in layers)
    ]
    return replace(design, targets_with_shared_items=frozenset(names))


def _copies_of_sides(first: Sequence[Rows], second: Sequence[Rows]) -> Array | None:
    """Return the copies that both sides have, or else those of one side."""
    by_side = [find_copies(first)]
    by_side.append(by_side[0] if first is second else find_copies(second))
    found = [codes for codes in by_side if codes is not None]
    if not found:
        return None
    if len(found) == 2 and (in_both := find_copies([*first, *second])) is not None:
        return in_both
    return found[0]
