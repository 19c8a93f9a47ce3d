"""Hooks that act only for their owner, and never outlive their block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from ..._inputs._torch import has_work_of_its_own

# Experiments on a model may start in the middle of a real pass, or of an intervention.
# A hook acts only at the depth at which it was added, so neither disturbs the other.
_depth = ContextVar("depth", default=0)

# torch numbers its hooks with a counter that threads share.
_adding = threading.Lock()

# Where a module keeps its hooks, and its notes about them.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
NOTE_TABLES = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")


@contextmanager
def experimenting() -> Iterator[None]:
    """Run passes that skrep's present hooks neither see nor edit."""
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


def users_hooks(module: Any) -> list[Any]:
    """Return a module's hooks, less skrep's and those that only collect outputs."""
    return [
        hook
        for hook in _hooks_of(module)
        if _package_of(hook) not in ("skrep", "transformers")
    ]


def has_hooks_of_skrep(module: Any) -> bool:
    """Tell whether a module is being read or edited, as inside `intervene`."""
    return "skrep" in map(_package_of, _hooks_of(module))


def _hooks_of(module: Any) -> list[Any]:
    return [
        hook for table in HOOK_TABLES for hook in list(vars(module)[table].values())
    ]


def _package_of(hook: Any) -> str:
    return str(getattr(hook, "__module__", "")).partition(".")[0]


class Hooks:
    """A block of hooks, which act on the passes of the thread that made it.

    With `is_shared` they also act in threads that have no work of skrep's themselves,
    such as one in which ``generate`` feeds a streamer.
    """

    def __init__(self, *, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self._thread = threading.get_ident()
        self._depth = _depth.get()
        self._added: list[tuple[Any, Callable[..., Any]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self.remove()
        finally:
            self.remove()  # what an interrupt has left

    def add(
        self, module: Any, side: str, hook: Callable[..., Any], **options: bool
    ) -> None:
        """Add ``hook(args, kwargs)`` before a module, or ``hook(output)`` after it."""

        # Another thread may call it without kwargs, while it is added or removed.
        def before(module: Any, args: Any, kwargs: Any = None) -> Any:
            return hook(args, kwargs) if kwargs is not None and self._acts() else None

        def after(module: Any, args: Any, output: Any) -> Any:
            return hook(output) if self._acts() else None

        # It is noted first, since an interrupt would lose the handle that torch
        # returns.
        self._added.append((module, before if side == "input" else after))
        with _adding:
            if side == "input":
                module.register_forward_pre_hook(before, with_kwargs=True, **options)
            else:
                module.register_forward_hook(after, **options)

    def remove(self) -> None:
        """Take all the hooks off their modules."""
        for module, hook in self._added:
            for table in HOOK_TABLES:
                for key, registered in vars(module)[table].copy().items():
                    if registered is hook:
                        for name in (*NOTE_TABLES, table):
                            vars(module)[name].pop(key, None)
        self._added = []

    def _acts(self) -> bool:
        if not self._added or _depth.get() != self._depth:
            return False
        if threading.get_ident() == self._thread:
            return True
        return self._is_shared and not has_work_of_its_own()
