"""Notice targets that are valid, but probably not what the user meant."""

from collections.abc import Iterator

import numpy as np

from .._core._types import Array
from ..exceptions import Caution
from ._targets import Target

# Up to this many distinct whole numbers look like classes, and more like a quantity.
FEW_VALUES = 20

# Values that files and libraries write for "no label".
TEXT_PLACEHOLDERS = ("", "_", "n/a", "nan", "<na>", "null")
NUMBER_PLACEHOLDERS = (-100, -999, -9999)


def doubts_about_kind(target: Target, *, is_implied: bool = False) -> Iterator[Caution]:
    """Yield a caution if a target's dtype may have misled the reading of it.

    With `is_implied`, a probe or a metric has already said what the target is.
    """
    values = target.values[target.known_rows]
    if target.classes is None:
        if is_implied or (values % 1).any():
            return
        n_distinct = len(np.unique(values))
        if n_distinct <= min(FEW_VALUES, len(values) / 5):
            yield (
                Caution(
                    "floats_as_quantity",
                    f"Target {target.name!r} holds only {n_distinct} whole numbers, "
                    "but as floats, so it is read as a quantity. For classes pass "
                    "task='classification'; task='regression' confirms a quantity.",
                )
            )
        return
    if target.n_classes <= FEW_VALUES:
        if not is_implied and _look_like_counts(target.classes, values):
            yield Caution(
                "counts_as_classes",
                f"Target {target.name!r} looks like a count, but as integers it is "
                f"read as {target.n_classes} classes. For a count pass "
                "task='regression'; task='classification' confirms classes.",
            )
        return
    is_doubtful = target.n_classes > len(values) / 2
    if target.classes.dtype.kind in "iu":
        is_doubtful = target.n_classes > len(values) / 10
        is_doubtful |= not is_implied and not _look_like_codes(target.classes, values)
    if is_doubtful:
        yield (
            Caution(
                "many_classes",
                f"Target {target.name!r} is read as {target.n_classes:,} classes, for "
                f"{len(values):,} rows. If it is a quantity, pass floats or "
                "task='regression'; task='classification' confirms classes.",
            )
        )


def _look_like_counts(classes: Array, codes: Array) -> bool:
    """Tell whether integers lie close together, and thin out above their mode."""
    if classes.dtype.kind not in "iu" or len(classes) < 4 or classes[0] < 0:
        return False
    counts = np.bincount(codes)
    tail = counts[counts.argmax() :]
    thins_out = (np.diff(tail) <= 3 * np.sqrt(tail[:-1] + 1)).all()
    has_rare_top = len(tail) > 2 and counts[-1] < 0.025 * len(codes)
    return bool(np.ptp(classes) < 2 * len(classes) and thins_out and has_rare_top)


def _look_like_codes(classes: Array, codes: Array) -> bool:
    """Tell whether integers count up from 0 or 1, and are about equally common."""
    counts = np.bincount(codes)
    counts_up = classes[0] in (0, 1) and np.ptp(classes) == len(classes) - 1
    return bool(counts_up and counts.max() <= 10 * counts.min())


def doubts_about_placeholders(target: Target) -> Iterator[Caution]:
    """Yield a caution for each value of a target that seems to stand for none."""
    labels = target.classes
    if labels is None:
        labels = target.values[target.known_rows]
    if labels.dtype.kind in "if":
        # Negative numbers are placeholders only if no real value is negative.
        negatives = labels[labels < 0]
        suspects = list(NUMBER_PLACEHOLDERS)
        if target.n_classes > 3:  # -1 and 1, or -1, 0 and 1, are usual labels
            suspects.append(-1)
        are_suspect = np.isin(negatives, suspects).all()
        found = np.unique(negatives).tolist() if are_suspect else []
    else:
        found = [
            label
            for label in labels.tolist()
            if isinstance(label, str) and label.strip().lower() in TEXT_PLACEHOLDERS
        ]
    for label in found:
        yield (
            Caution(
                "placeholder",
                f"Target {target.name!r} has the value {label!r}, which is scored like "
                "any other. If it stands for no label, leave those rows out: in "
                "probe_layers, replace it with None and pass missing='drop'.",
            )
        )
