"""Keep what users stored with earlier releases opening.

This is the only module that knows old module paths and old pickled state. A new pickle
finds objects and functions by their public names and carries `STATE_VERSION`, so code
may move freely. To change what an object stores, raise that version and add a step to
`UPGRADES`. Only a pickle of a bare public class names the module that defines it, so a
class that moves gets a line in `OLD_PATHS`.
"""

import sys
from collections.abc import Mapping
from math import nan
from types import ModuleType
from typing import Any

import numpy as np

STATE_VERSION = 8
VERSION_KEY = "_skrep_version"

# The private modules that pickles name: those of version 1 for everything, and later
# ones for a bare class.
OLD_PATHS = {
    "skrep._math._cka_stream": ["CKAStream"],
    "skrep._math._moments": ["Moments"],
    "skrep._math._neighbors": ["NeighborIndex"],
    "skrep._study.reports._report": ["Report"],
    "skrep._targets": ["Target"],
    "skrep.geometry._collapse": ["NeuralCollapse", "neural_collapse"],
    "skrep.geometry._contrast": ["info_nce", "plot_cosines"],
    "skrep.geometry._embedding": ["MCR2Embedding"],
    "skrep.geometry._points": ["MovedPoints", "RateHistory", "maximize_rate_reduction"],
    "skrep.geometry._rates": [
        "coding_length",
        "coding_rate",
        "rate_reduction",
        "rate_reduction_bound",
        "rate_reduction_scorer",
    ],
    "skrep.geometry._subspaces": ["NearestSubspaceClassifier", "subspace_angles"],
    "skrep.neighbors._error": ["NNErrorResult", "nn_error"],
    "skrep.neighbors._projection": ["ProjectionCheck", "check_projection"],
    "skrep.neighbors._scorer": ["NNErrorScorer"],
    "skrep.networks._extract": ["extract_layers"],
    "skrep.networks._features": ["LayerFeatures"],
    "skrep.networks._random_relu": ["RandomReLUFeatures"],
    "skrep.networks._store": ["load_layers"],
    "skrep.networks._twin": ["random_twin"],
    "skrep.networks._words": ["extract_words"],
    "skrep.probing._control_task": ["ControlTaskProbe", "ControlTaskResult"],
    "skrep.probing._eraser": ["ConceptEraser"],
    "skrep.probing._erasure_test": ["ErasureResult", "erasure_test"],
    "skrep.probing._mdl": ["MDLProbe"],
    "skrep.probing._pca_curve": ["PCACurve", "pca_probe_curve"],
    "skrep.probing._ridge": ["RidgeProbe", "RidgeProbeClassifier"],
    "skrep.probing._ridge_cv": ["RidgeProbeCV", "RidgeProbeClassifierCV"],
    "skrep.probing._selectivity": ["SelectivityScorer"],
    "skrep.report._audit": ["Audit", "audit"],
    "skrep.report._probe_layers": ["probe_layers"],
    "skrep.report._probe_report": ["ProbeReport"],
    "skrep.similarity._cca": ["mean_cca", "procrustes_distance", "pwcca", "svcca"],
    "skrep.similarity._cka": ["cka_scorer", "linear_cka"],
    "skrep.similarity._cka_estimator": ["LinearCKA"],
    "skrep.similarity._cka_matrix": ["CKAMatrix", "cka_matrix"],
    "skrep.similarity._pairwise": ["mutual_knn", "rbf_cka", "rsa"],
    "skrep.similarity._permutation": ["PermutationResult", "cka_permutation_test"],
}

# The public classes, by name.
CLASSES: dict[str, Any] = {}


def create(name: str, *arguments: Any) -> Any:
    """Return a new object of a public class, for a pickle to fill."""
    return CLASSES[name].__new__(CLASSES[name], *arguments)


class Versioned:
    """A base for estimators and results, whose pickles carry a state version."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        name = type(self).__name__
        if CLASSES.get(name) is not type(self):  # a user's own subclass
            return super().__reduce_ex__(protocol)
        return create, (name,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), VERSION_KEY: STATE_VERSION}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = dict(state)
        version = state.pop(VERSION_KEY, 1)
        if version > STATE_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was stored by a later release of skrep, "
                f"with state version {version}. Upgrade skrep to open it."
            )
        for upgrade in UPGRADES[version - 1 :]:
            upgrade({cls.__name__ for cls in type(self).__mro__}, state)
        vars(self).update(state)


def _upgrade_from_1(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 1 to version 2."""
    if "ControlTaskProbe" in class_names:
        state["scoring"] = None
        state.pop("_majorities", None)
    if "ProbeReport" in class_names:
        # Its corrected columns cannot be found again without the layers.
        state.update(baselines={}, second_opinions={}, evidence={}, kept=None)
    if "LayerFeatures" in class_names:
        state["layout"] = None
    if "PCACurve" in class_names:
        state["cautions"] = ()


def _upgrade_from_2(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 2 to version 3."""
    if "ConceptEraser" in class_names:
        state["shrinkage"] = 0.0
        if "mean_" in state:
            state["shrinkage_"] = 0.0
    if "MCR2Embedding" in class_names:
        state.update(early_stopping=False, validation_fraction=0.1, n_iter_no_change=10)
        if "weights_" in state:
            state["validation_scores_"] = None
    if "NeuralCollapse" in class_names:
        state.update(within_class_chance=nan, etf_distance_chance=nan)
        state["dimensions_chance"] = state["dimensions"] * nan
    if "Audit" in class_names:
        state.update(
            similarity=None, similarity_twin=None, pictures={}, uses={}, methods=""
        )
    if "CKAMatrix" in class_names:
        state["cautions"] = ()
    if "ErasureResult" in class_names:
        # Its interval cannot be found again without the rows.
        state.update(effect=state["random_score"] - state["erased_score"])
        state.update(effect_low=nan, effect_high=nan, used=None, cautions=())


def _upgrade_from_3(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 3 to version 4."""
    if "Report" in class_names and "cautions" in state:
        coded = (create("Caution", "unknown", text) for text in state["cautions"])
        state["cautions"] = type(state["cautions"])(coded)
    if "ProbeReport" in class_names:
        state["correction"] = "fwer"
    if "MCR2Embedding" in class_names:
        state["unlabeled"] = None
    if "LayerFeatures" in class_names:
        state.update(positions="all", tokenizer=None)


def _upgrade_from_4(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 4 to version 5."""
    with_design = {
        "ErasureResult",
        "InterventionReport",
        "PCACurve",
        "PermutationResult",
        "ProbeReport",
        "SimilarityDifference",
        "SimilarityMatrix",
        "TransferReport",
    }
    if class_names & with_design:
        state["design"] = ""
    if class_names & {"ErasureResult", "InterventionReport"}:
        state["has_given"] = False
    if class_names & {"ErasureResult", "SimilarityDifference"}:
        state["undecided"] = False
    if "SimilarityMatrix" in class_names:
        state["undecided"] = np.zeros(state["values"].shape, dtype=bool)
    if "ProbeReport" in class_names:
        state["checksum"] = 0
    if "LayerFeatures" in class_names:
        # What was fitted after it has seen chats whose last message was closed.
        closed = {"continue_final_message": False}
        state["template_options"] = None if state["tokenizer"] is None else closed
    if "ControlTaskProbe" in class_names and "probe_" in state:
        state.pop("_shuffles_across_groups", None)
        state["_has_outdated_controls"] = True


def _upgrade_from_5(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 5 to version 6."""
    if "_remarks" not in state:  # which only a plain Report had
        return
    table, settings = state["table"], state["settings"]
    state["notes"] = state.pop("_remarks")
    for name, value in settings.items():
        state.setdefault(name, value)
    if "chance" in table:
        state.setdefault("chance", table["chance"])
    # Its columns told how it was drawn.
    drawing: dict[str, Any] = {"band": settings.get("ceiling")}
    if "layer" in table and "strength" in table:
        drawing.update(kind="lines", x="strength", below="divergence")
    elif "layer" in table and "size" in table:
        drawing.update(kind="lines", x="size", is_log=True)
    elif "column" in table:
        drawing.update(kind="map")
    state["_drawing_options"] = drawing


def _upgrade_from_6(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 6 to version 7."""
    if "RidgeProbeClassifierCV" in class_names:
        state["readout"] = "largest"


def _upgrade_from_7(class_names: set[str], state: dict[str, Any]) -> None:
    """Bring the state of an object of these classes from version 7 to version 8."""
    if "NNErrorResult" in class_names:
        state["layers"] = None
    if "ProbeReport" in class_names:
        state["selected"] = None  # which would need the twins' predictions
    if "MCR2Embedding" in class_names:
        state["label_noise"] = False
    if "ControlTaskProbe" in class_names and "probe_" in state:
        was_upgraded = state.pop("_earlier_shuffle", None) is not None
        state.setdefault("_has_outdated_controls", was_upgraded)


UPGRADES = [
    _upgrade_from_1,
    _upgrade_from_2,
    _upgrade_from_3,
    _upgrade_from_4,
    _upgrade_from_5,
    _upgrade_from_6,
    _upgrade_from_7,
]


def publish(module: str, things: Mapping[str, Any]) -> None:
    """Make pickles name `things` by a public module, and let old paths find them."""
    for name, thing in things.items():
        if module == "skrep" and isinstance(thing, type):
            CLASSES[name] = thing  # it keeps its module, where inspect finds its source
        else:
            thing.__module__ = module
    for path, names in OLD_PATHS.items():
        for name in things.keys() & names:
            for needed in (path.rpartition(".")[0], path):
                sys.modules.setdefault(needed, ModuleType(needed))
            setattr(sys.modules[path], name, things[name])
