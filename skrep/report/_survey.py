"""The audit's measures that take a subsample: CKA, neighbours, PCA and coding rates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, product
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core._memory import check_memory
from .._core._pca import principal_axes
from .._core._progress import inner_progress
from .._core._rows import subsample
from .._core._types import Array, Rows, Split
from .._inputs._arrays import IN_BLOCKS, check_matrix
from .._inputs._labels import groups_of
from .._inputs._layers import Layers, name_layers, read_twins
from .._inputs._targets import Target
from .._results._readings import conclude
from .._results._tables import columns_of, has_values, split_by
from .._study._sweep import Source, Sweep, network_then_twins
from .._study.design._design import Design, declared_design
from .._study.design._folds import is_default, main_factor, make_folds, strata_of
from .._study.design._plan import make_plan
from .._study.inference._corrections import Standard
from .._study.metrics._metric import Metric, mean_of_defined
from ..exceptions import Caution
from ..geometry import describe_layers
from ..geometry._rates import rate_reduction_bound
from ..neighbors import nn_error
from ..neighbors._error import compared_values
from ..neighbors._projection import index_spaces, picture_errors
from ..probing import PCACurve
from ..probing.studies._pca_curve import measure_curves
from ..probing.studies._questions import Questions
from ..similarity import CKAMatrix, SimilarityMatrix, cka_matrix, similarity_matrix

MAX_COMPONENTS = 256
MAX_FOLDS = 5
N_SHUFFLES = 3
MAX_DRAWN_ROWS = 600
# Debiased CKA allows for groups only if there are this many.
MIN_GROUPS = 4

# The columns of an audit's geometry, and those of `describe_layers` that they are.
GEOMETRY_COLUMNS = {
    "rate_reduction": "rate_reduction",
    "random": "random_rate_reduction",
    "shuffled": "shuffled_rate_reduction",
    "bound": "bound",
    "random_shuffled": "random_shuffled_rate_reduction",
}


class Subsample:
    """The same `rows` of arrays that have `n_rows`, within the memory limit.

    Those of twins wait in a folder, so memory does not grow with their number.
    """

    def __init__(self, rows: Array, n_rows: int, folder: str) -> None:
        self.rows = rows
        self.n_rows = n_rows
        self.folder = folder
        self.twins: list[Layers] = []
        self._n_bytes = 0

    def take(self, data: ArrayLike, name: str) -> Array:
        """Validate an array, and return a copy of the chosen rows to keep in memory."""
        X = check_matrix(data, name, n_rows=self.n_rows, keeps=IN_BLOCKS)
        self._n_bytes += len(self.rows) * X.shape[1] * X.dtype.itemsize
        check_memory(
            self._n_bytes,
            "The audit's subsample",
            "Pool the columns or lower max_samples",
        )
        return np.asarray(X[self.rows])

    def watch_twins(self, random_layers: Any, names: Sequence[str]) -> Iterator[Layers]:
        """Yield each twin, and keep its rows as it passes."""
        for number, twin in enumerate(read_twins(random_layers, names), 1):
            in_use = self._n_bytes
            self.add_twin(
                (name, self.take(twin[name], Source("twin", name, number).label))
                for name in names
            )
            self._n_bytes = in_use
            yield twin

    def add_twin(self, layers: Iterable[tuple[str, Rows]]) -> None:
        """Store the rows of one more twin."""
        paths = {}
        for number, (name, layer) in enumerate(layers):
            paths[name] = Path(self.folder, f"{len(self.twins)}-{number}.npy")
            np.save(paths[name], np.asarray(layer))
        self.twins.append(Layers(np.load, paths))


class NeighborErrors(NamedTuple):
    """One array's leave-one-out error and its chance level, by target."""

    error: dict[str, float]
    chance: dict[str, float]
    cautions: set[Caution]


class Similarities(NamedTuple):
    """CKA among a network's layers, and its mean with those of the twins, if any."""

    debiased: SimilarityMatrix
    debiased_twin: SimilarityMatrix | None
    plain: CKAMatrix
    plain_twin: CKAMatrix | None


class Survey:
    """Measures of one subsample, which note their cautions as they go."""

    def __init__(
        self,
        layers: Mapping[str, Array],
        sample: Subsample,
        targets: list[Target],
        design: Design,
        cv: Any,
        seed: int,
    ) -> None:
        self.layers = layers
        self.twins = sample.twins or None
        self.targets = [target.take(sample.rows) for target in targets]
        groups = main_factor(targets[0], design.clusters)
        self.groups = groups_of(groups, sample.rows)
        self.seed = seed
        self.cautions: list[Caution] = []
        # For a target that a layer's 2-D picture hides: some rows of it, and their
        # values.
        self.pictures: dict[tuple[str, str], tuple[Array, Array]] = {}

        self.cv: int | list[Split] = MAX_FOLDS
        if self.groups is not None:
            self.cv = min(MAX_FOLDS, int(self.groups.max()) + 1)
        if len(design.factors) > 1:
            names = zip([*design.names, "copies"], design.factors, strict=False)
            name = next(name for name, codes in names if codes is groups)
            self._note(
                "one_factor",
                f"CKA, neighbours and coding rates allow only for the factor {name!r} "
                "of groups, so rows that share another may flatter them.",
            )
        elif is_default(cv) and design.series is None:
            return
        # The user's own folds, or crossed or contiguous ones, are cut down to the
        # subsample.
        splits = make_folds(design, cv, *strata_of(targets, cv), seed).splits
        self.cv = [
            (
                np.flatnonzero(np.isin(sample.rows, train)),
                np.flatnonzero(np.isin(sample.rows, test)),
            )
            for train, test in splits[:: ceil(len(splits) / MAX_FOLDS)]
        ]
        if groups is None:
            self._note(
                "neighbors_ignore_cv",
                "Neighbour errors leave out single rows, not the folds of cv. If rows "
                "that belong together flatter them, pass groups.",
            )

    def _note(self, code: str, text: str) -> None:
        self.cautions.append(Caution(code, text))

    def _usable_targets(self) -> list[Target]:
        """Return the targets that vary over several rows or groups of the subsample."""
        units = (
            np.arange(len(self.targets[0].values))
            if self.groups is None
            else self.groups
        )
        return [t for t in self.targets if t.varies and np.ptp(units[t.known_rows])]

    def neighbor_table(
        self, inputs: Array | None, names: Sequence[str], verbose: bool
    ) -> dict[str, Array]:
        """Return the neighbour error of each layer and target, beside its baselines."""
        sources = network_then_twins(
            name_layers(self.layers), self.twins, lambda X, _: X
        )
        shared = [] if inputs is None else [(Source("inputs"), inputs)]
        sweep = Sweep(
            chain(sources, shared),
            self._neighbor_errors,
            n_jobs=1,
            verbose=verbose,
            label="Neighbours",
        )
        self.cautions += [
            caution
            for caution in sweep.cautions()
            if caution.code not in ("identical_twins", "repeated_twins")
        ]
        of_inputs = sweep.results[Source("inputs")].error if shared else {}
        rows = []
        for layer, target in product(self.layers, names):
            of_layer = sweep.of_layer(layer)
            of_twins = (
                twin.error.get(target, np.nan) for twin in sweep.of_twins(layer)
            )
            rows.append(
                {
                    "layer": layer,
                    "target": target,
                    "error": of_layer.error.get(target, np.nan),
                    "input_error": of_inputs.get(target, np.nan),
                    "random_error": mean_of_defined(of_twins),
                    "chance_error": of_layer.chance.get(target, np.nan),
                }
            )
        return columns_of(rows)

    def _neighbor_errors(self, X: Array, source: Source) -> NeighborErrors:
        """Search once for all the targets that have the same rows."""
        together = defaultdict(list)
        for target in self._usable_targets():
            together[_known_key(target)].append(target)
        found = NeighborErrors({}, {}, set())
        for targets in together.values():
            known = targets[0].known_rows
            result = nn_error(
                X[known],
                {target.name: compared_values(target)[known] for target in targets},
                groups=groups_of(self.groups, known),
                task={target.name: target.task for target in targets},
            )
            found.error.update(zip(result.targets, result.error, strict=True))
            found.chance.update(zip(result.targets, result.chance_error, strict=True))
            if source.kind == "layer":
                found.cautions.update(result.cautions)
        return found

    def geometry_table(self, verbose: bool) -> dict[str, Array]:
        """Return each layer's rate reduction for each class target, with baselines."""
        found = {}
        for target in self._usable_targets():
            if target.n_classes and len(target.values[target.known_rows]) > 2:
                found[target.name] = self._rate_reductions(target, verbose)
        rows = [
            {"layer": layer, "target": target}
            | {name: table[column][i] for name, column in GEOMETRY_COLUMNS.items()}
            for i, layer in enumerate(self.layers)
            for target, table in found.items()
        ]
        if not rows:
            return {
                name: np.empty(0) for name in ["layer", "target", *GEOMETRY_COLUMNS]
            }
        return columns_of(rows)

    def _rate_reductions(self, target: Target, verbose: bool) -> dict[str, Any]:
        known = target.known_rows

        def of_known_rows(layers: Mapping[str, Array]) -> Layers:
            return Layers(
                lambda name: layers[name][known], {name: name for name in layers}
            )

        table = describe_layers(
            of_known_rows(self.layers),
            target.values[known],
            random_layers=self.twins and map(of_known_rows, self.twins),
            groups=groups_of(self.groups, known),
            figures="rate_reduction",
            n_shuffles=N_SHUFFLES,
            max_samples=None,
            random_state=self.seed,
            verbose=verbose,
        ).table
        sizes = np.unique_counts(target.values[known]).counts
        bounds = [rate_reduction_bound(sizes, X.shape[1]) for X in self.layers.values()]
        return table | {"bound": bounds}

    def pca_curves(
        self, probe_table: dict[str, Array], metrics: Sequence[Metric]
    ) -> dict[tuple[str, str], PCACurve]:
        """Return each target's PCA curve in the layer where its probe scored best."""
        tables = split_by(probe_table, "target")
        together = defaultdict(list)
        for target, metric in zip(self.targets, metrics, strict=True):
            table = tables[target.name]
            if has_values(table, "score"):
                best = str(table["layer"][table["score"].argmax()])
                kind = target.n_classes > 0
                together[best, kind, _known_key(target)].append((target, metric))
        curves: dict[tuple[str, str], PCACurve] = {}
        for (layer, *_), scored in inner_progress(together.items(), "PCA"):
            curves |= self._curves_and_pictures(layer, scored)
        order = [target.name for target in self.targets]
        return dict(sorted(curves.items(), key=lambda item: order.index(item[0][0])))

    def _curves_and_pictures(
        self, layer: str, scored: Sequence[tuple[Target, Metric]]
    ) -> dict[tuple[str, str], PCACurve]:
        """Find a layer's axes once for some targets, unless one of them spoils that."""
        targets, metrics = zip(*scored, strict=True)
        curves: dict[tuple[str, str], PCACurve] = {}
        try:
            for name, curve in self._pca_curves(self.layers[layer], targets, metrics):
                curves[name, layer] = curve
            self._check_picture(layer, targets)
        except ValueError as error:
            if len(scored) == 1:
                text = f"No PCA curve for {targets[0].name} in layer “{layer}”: {error}"
                self._note("no_pca_curve", text)
            for alone in scored if len(scored) > 1 else ():
                curves |= self._curves_and_pictures(layer, [alone])
        return curves

    def _pca_curves(
        self, X: Array, targets: Sequence[Target], metrics: Sequence[Metric]
    ) -> Iterator[tuple[str, PCACurve]]:
        rng = np.random.default_rng(self.seed)
        design = declared_design(len(X), self.groups, False)
        plan = make_plan(design, targets, metrics, cv=self.cv, rng=rng)
        fewest = min(len(train) for task in plan.tasks for train, _ in task.splits)
        if not all(target.varies for target in targets):
            raise ValueError("It has the same value in every row of the subsample.")
        names = [target.name for target in targets]
        study, measured = measure_curves(
            X,
            Questions(names, list(targets), list(metrics), set(), []),
            Standard(0.95),
            n_components=min(MAX_COMPONENTS, X.shape[1], max(fewest // 2, 1)),
            cv=plan.splits,
            groups=self.groups,
            order=False,
        )
        for name in names:
            yield name, conclude(study, [each.curve_of([name]) for each in measured])

    def _check_picture(self, name: str, targets: Sequence[Target]) -> None:
        """Keep some rows of a layer's 2-D picture, for each target that it hides."""
        X = self.layers[name]
        known = np.arange(len(X))[targets[0].known_rows]
        # A picture shows a target as one colour.
        targets = [target.take(known) for target in targets if target.values.ndim == 1]
        if not targets:
            return
        spaces = X[known], principal_axes(X, 2).project(X[known])
        groups = groups_of(self.groups, known)
        errors = picture_errors(index_spaces(*spaces), spaces, targets, groups)
        drawn = subsample(len(known), MAX_DRAWN_ROWS, np.random.default_rng(self.seed))
        for target in compress(targets, errors.is_hidden):
            self.pictures[target.name, name] = (spaces[1][drawn], target.values[drawn])
            self._note(
                "picture_hides_target",
                f"A 2-D PCA picture of layer “{name}” hides {target.name}: neighbours "
                "share it in the full layer, and not in the picture.",
            )

    def compare_layers(self, verbose: bool) -> Similarities:
        """Return CKA among the layers and with the twins', and note what limits it."""
        groups = self.groups
        if groups is not None and groups.max() + 1 < MIN_GROUPS:
            groups = None
            self._note(
                "cka_ignores_groups",
                "There are too few groups for CKA to allow for them, so the values "
                "under “Which layers are alike?” may be too high.",
            )
        debiased = partial(
            similarity_matrix, self.layers, groups=groups, order=False, n_permutations=0
        )
        within = debiased(verbose=verbose)
        self.cautions += within.cautions
        if len(near := np.argwhere(np.triu(within.low <= 0, 1))):
            i, j = near[0]
            others = (
                f", as it is for {len(near) - 1} more pairs" if len(near) > 1 else ""
            )
            self._note(
                "cka_near_chance",
                f"CKA of “{within.rows[i]}” and “{within.rows[j]}” is "
                f"{within.values[i, j]:z.2f}, near its chance level of 0{others}.",
            )
        twins = self.twins or []
        of_twins = partial(inner_progress, twins, "CKA of twins")
        return Similarities(
            within,
            _mean_matrix([debiased(twin, confidence=None) for twin in of_twins()]),
            cka_matrix(self.layers),
            _mean_matrix([cka_matrix(self.layers, twin) for twin in of_twins()]),
        )


def _known_key(target: Target) -> bytes:
    """Return what is equal for targets that are known in the same rows."""
    return b"" if target.is_known is None else target.is_known.tobytes()


def _mean_matrix(matrices: Sequence[Any]) -> Any:
    """Return the mean of some matrices of similarity, or None of none."""
    if not matrices:
        return None
    values = np.mean([matrix.values for matrix in matrices], axis=0)
    chance = np.mean([matrix.chance for matrix in matrices], axis=0)
    return replace(matrices[0], values=values, chance=chance)
