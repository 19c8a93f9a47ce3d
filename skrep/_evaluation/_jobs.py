"""Run the steps of a long job in parallel."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from sklearn.utils.parallel import Parallel, delayed

from .._config import call_with_config, get_config
from .._math._rows import find_remote

T = TypeVar("T")


def run_jobs(
    function: Callable[..., T],
    arguments: Iterable[tuple[Any, ...]],
    n_jobs: int | None,
    require: str | None = None,
) -> list[T]:
    """Return each ``function(*a)``, drawing arguments only as workers come free."""
    arguments = iter(arguments)
    first = list(islice(arguments, 1))
    # Rows on a cluster are worked on there; another process would pull them in.
    n_jobs = 1 if first and find_remote(*first[0]) is not None else n_jobs
    arguments = chain(iter(first), arguments)
    del first
    config = get_config()

    def with_config() -> Iterator[Any]:
        # joblib draws arguments in a thread of its own, and drawing may check a layer.
        while (item := call_with_config(config, next, arguments, None)) is not None:
            yield delayed(call_with_config)(config, function, *item)
            del item  # or two layers are alive while the next is loaded

    parallel = Parallel(n_jobs, pre_dispatch="n_jobs", batch_size=1, require=require)
    return parallel(with_config())
