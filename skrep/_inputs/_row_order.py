"""Notice pandas objects whose indexes say that their rows are in other orders."""

from collections.abc import Mapping
from typing import Any

from ..exceptions import Caution, warn_of


class RowOrder:
    """Compare the indexes of the pandas objects that describe the same rows."""

    def __init__(self, **tables: Any) -> None:
        self._first: tuple[str, Any] | None = None
        self.cautions: list[Caution] = []
        for name, data in tables.items():
            self.check(data, name)

    def check(self, data: Any, name: str) -> None:
        """Note it if `data` has the first index that was seen, in another order."""
        if isinstance(data, Mapping):
            for column in data.values():
                self.check(column, name)
            return
        index: Any = getattr(data, "index", None)
        if self.cautions or not hasattr(index, "equals"):
            return
        if self._first is None:
            self._first = (name, index)
        first_name, first = self._first
        if (
            len(index) == len(first)
            and not index.equals(first)
            and index.isin(first).all()
        ):
            self.cautions.append(
                Caution(
                    "row_order",
                    f"{name} has the index of {first_name} in another order. Rows are "
                    "matched by position, and not by index. To match by index, reindex "
                    "one by the other first; to confirm the positions, pass arrays.",
                )
            )


def warn_of_row_order(**tables: Any) -> None:
    """Warn if pandas objects among a function's arguments are in different orders."""
    warn_of(RowOrder(**tables).cautions, stacklevel=3)
