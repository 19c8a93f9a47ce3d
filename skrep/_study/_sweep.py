"""Run one measurement on every source: each layer, each twin and each baseline."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, islice, starmap
from typing import Any, Generic, NamedTuple, TypeVar

from joblib import effective_n_jobs
from sklearn.utils.parallel import Parallel, delayed

from .._config import call_with_config, get_config
from .._core._device import device_of
from .._core._progress import progress, watched
from .._core._rows import find_remote
from .._core._sequences import as_matrix
from .._core._types import Rows
from .._core._wording import listing
from .._inputs._layers import Layers, read_twins
from ..exceptions import Caution, prefixed
from .design._copies import sample_checksum

T = TypeVar("T")
U = TypeVar("U")

IDENTICAL_TWINS = Caution(
    "identical_twins",
    "All twins give the same predictions, so the spread between twins is unknown. Give "
    "each its own random_state.",
)
REPEATED_TWINS = Caution(
    "repeated_twins",
    "Some twins are the same as others, and each was counted once. Give each its own "
    "random_state.",
)


class Source(NamedTuple):
    """What is measured."""

    kind: str  # "layer", "twin", "inputs", "given", "baseline" or "types"
    name: str = ""  # of the layer or of a user's baseline; empty for whole networks
    twin: int = 0  # counted from 1

    @property
    def label(self) -> str:
        """What an error calls it."""
        if self.kind == "twin":
            return f"Layer {self.name!r} of twin {self.twin}"
        return f"{self.kind.title()} {self.name!r}" if self.name else self.kind

    @property
    def title(self) -> str:
        """What a sentence calls a baseline that all layers share."""
        titles = {"inputs": "the inputs", "given": "the given columns"}
        return titles.get(self.kind, f"the baseline “{self.name}”")


def network_then_twins(
    layers: Layers, random_layers: Any, check: Callable[[Any, Source], Rows]
) -> Iterator[tuple[Source, Rows]]:
    """Yield each checked layer of the network, and then of one twin after another."""
    for name in layers:
        source = Source("layer", name)
        yield source, check(layers[name], source)
    twins = () if random_layers is None else read_twins(random_layers, list(layers))
    for number, twin in enumerate(twins, 1):
        for name in layers:
            source = Source("twin", name, number)
            yield source, check(twin[name], source)


class Sweep(Generic[T]):
    """The result of one measurement for each source.

    Sources are drawn one at a time, as workers come free, so only those that are being
    measured are in memory. A result may have ``cautions``.
    """

    def __init__(
        self,
        sources: Iterable[tuple[Source, Any]],
        measure: Callable[[Any, Source], T],
        *,
        n_jobs: int | None = None,
        verbose: bool = False,
        label: str = "",
        total: int | None = None,
    ) -> None:
        jobs = map(partial(_as_job, measure), progress(sources, verbose, label, total))
        self.results: dict[Source, T] = {}
        checksums = defaultdict(list)
        with watched(verbose):
            measured = run_jobs(_measure_source, jobs, n_jobs)
        for source, result, checksum in measured:
            self.results[source] = result
            if source.kind in ("layer", "twin"):
                checksums[source.twin].append(checksum)
        # What tells this network from another, which may score the same on every row.
        self.checksum = hash(tuple(checksums.pop(0, ())))

        # A repeated twin would make the twins seem to agree more than they do.
        distinct = {tuple(sums): number for number, sums in checksums.items()}
        self.twins_differ = len(distinct) > 1
        self._numbers = sorted(distinct.values() if self.twins_differ else checksums)
        self.n_twins = len(self._numbers)
        self._has_repeats = self.n_twins < len(checksums)

    def with_results(self, results: dict[Source, U]) -> "Sweep[U]":
        """Return the sweep of the same sources with other results."""
        sweep: Any = copy(self)
        sweep.results = results
        return sweep

    def of_layer(self, name: str) -> T:
        """Return the result for one of the network's own layers."""
        return self.results[Source("layer", name)]

    def of_twins(self, name: str) -> list[T]:
        """Return the result for that layer in each twin."""
        return [self.results[Source("twin", name, number)] for number in self._numbers]

    def cautions(self) -> Iterator[Caution]:
        """Yield each caution of the results once, saying which sources it is about."""
        places = defaultdict(list)
        for source, result in self.results.items():
            for caution in getattr(result, "cautions", ()):
                places[caution].append(source)
        for caution in sorted(places):
            yield prefixed(f"For {_describe(places[caution])},", caution)
        if self.n_twins > 1 and not self.twins_differ:
            yield IDENTICAL_TWINS
        if self._has_repeats:
            yield REPEATED_TWINS


def _as_job(measure: Any, item: tuple[Source, Any]) -> tuple[Any, ...]:
    return measure, *item


def _measure_source(
    measure: Callable[[Any, Source], T], source: Source, rows: Any
) -> tuple[Source, T, int]:
    is_layer = source.kind in ("layer", "twin") and source.name
    checksum = sample_checksum(as_matrix(rows)) if is_layer else 0
    return source, measure(rows, source), checksum


def _describe(sources: Sequence[Source]) -> str:
    """Name some sources in a sentence."""
    layers = [source.name for source in sources if source.kind == "layer"]
    twins = [source.name for source in sources if source.kind == "twin"]
    parts = [listing(layers)] if layers else []
    if twins:
        parts.append(f"a twin of {listing(list(dict.fromkeys(twins)))}")
    parts += [
        source.title for source in sources if source.kind not in ("layer", "twin")
    ]
    return " and ".join(dict.fromkeys(parts))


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
    if first and device_of(*first[0]) is not None:
        require = "sharedmem"  # another process would need a copy on the device
    arguments = chain(iter(first), arguments)
    del first
    if effective_n_jobs(n_jobs) == 1:
        # scikit-learn's Parallel would swap the warning filters of all threads.
        return list(starmap(function, arguments))
    config = get_config()

    def with_config() -> Iterator[Any]:
        # joblib draws arguments in a thread of its own, and drawing may check a layer.
        while (item := call_with_config(config, next, arguments, None)) is not None:
            yield delayed(call_with_config)(config, function, *item)
            del item  # or two layers are alive while the next is loaded

    parallel = Parallel(n_jobs, pre_dispatch="n_jobs", batch_size=1, require=require)
    return parallel(with_config())
