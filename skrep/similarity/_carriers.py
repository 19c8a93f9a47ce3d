"""Caution against a CKA value that a few rows or one direction carry."""

from collections.abc import Sequence

from .._display._results import join_names
from .._math._carriers import find_carriers
from .._math._rows import find_remote
from .._math._types import Rows
from ..exceptions import Caution

# Among fewer columns or rows, it is no surprise that one leads.
MIN_COLUMNS = 8
MIN_ROWS = 20

MAX_IN_FAR_ROWS = 0.5
MAX_IN_TOP_DIRECTION = 0.85


def carrier_cautions(
    layers: Sequence[Rows], labels: Sequence[str], *, debiased: bool
) -> list[Caution]:
    """Return a caution for each of the two causes that some of the layers have."""
    by_rows = {}
    by_direction = []
    for layer, label in zip(layers, labels, strict=True):
        is_small = layer.shape[0] < MIN_ROWS or layer.shape[1] < MIN_COLUMNS
        if is_small or find_remote(layer) is not None:
            continue
        found = find_carriers(layer, with_diagonal=not debiased)
        if found.n_varying < MIN_COLUMNS:
            continue
        if found.in_far_rows > MAX_IN_FAR_ROWS:
            by_rows[label] = found.far_rows
        elif found.in_top_direction > MAX_IN_TOP_DIRECTION:
            by_direction.append(label)
    cautions = []
    if by_rows:
        cautions.append(
            Caution(
                "far_rows",
                f"In {join_names(list(by_rows))}, a few rows carry CKA: at most "
                f"{100 * max(by_rows.values()):.2g}% of the rows lie far from the "
                "rest, as a language model's first tokens do. The value says little "
                "about the other rows. Leave out the rows with the largest norms, or "
                "use mutual_knn.",
            )
        )
    if by_direction:
        cautions.append(
            Caution(
                "one_direction",
                f"In {join_names(by_direction)}, one direction carries CKA, so the "
                "value says little about the other directions. Compare it with "
                "linear_cka(..., drop_top=1), or standardise the columns.",
            )
        )
    return cautions
