"""Describe how an audit was made: its settings, and a paragraph for a paper."""

import platform
import sys
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import scipy
import sklearn
from numpy.typing import ArrayLike

from .._core._types import Array
from .._core._wording import join_names
from .._inputs._torch import is_module, outermost_hugging_face
from .._study.inference._corrections import Standard
from .._study.inference._verdicts import has_few_groups
from .._study.metrics._scoring import metric_title
from .._version import __version__
from ..causal import InterventionReport
from ..probing._linear_probe import is_built_in
from ..probing.studies._probe_report import ProbeReport

DEFAULT_PROBE = "ridge, with a logistic readout for classes; alpha chosen in each fold"


def describe_settings(
    probes: ProbeReport,
    sampled: Mapping[str, Array],
    options: Mapping[str, Any],
    given: ArrayLike | None,
    max_samples: int,
    seed: int,
) -> dict[str, str]:
    """Return what it takes to repeat an audit, whose subsample is `sampled`."""
    rows = f"{probes.n_samples:,}"
    if max_samples < probes.n_samples:
        rows += f", of which {max_samples:,} for all but the probes"
    twins = str(probes.n_twins)
    if probes.stand_ins:
        twins += " random ReLU stand-ins"
    settings = {
        "rows": rows,
        "layers": ", ".join(f"{name} ({X.shape[1]:,})" for name, X in sampled.items()),
        "twins": twins,
        "groups": "none" if probes.n_groups is None else f"{probes.n_groups:,}",
        "design": probes.design,
        "control": str(max(probes.table["control"].tolist())),
        **{name: repr(value) for name, value in options.items()},
        "baselines": ", ".join(probes.baselines) or "none",
        "given": "none" if given is None else f"an array of shape {np.shape(given)}",
        "max_samples": str(max_samples),
        "random_state": str(seed),
        "versions": _versions(),
    }
    if options["probe"] is None:
        settings["probe"] = DEFAULT_PROBE
    if not (isinstance(options["cv"], Integral) or hasattr(options["cv"], "split")):
        settings["cv"] = f"{probes.n_splits} splits"
    return settings


def _versions() -> str:
    return (
        f"skrep {__version__}, scikit-learn {sklearn.__version__}, numpy "
        f"{np.__version__}, scipy {scipy.__version__}, "
        f"Python {platform.python_version()}"
    )


def describe_model(model: Any) -> dict[str, str]:
    """Return the settings that say which model was audited."""
    settings = {"model": type(model).__name__}
    if not is_module(model):
        return settings
    parts = outermost_hugging_face(model)
    if names := [part.name_or_path for part in parts if part.name_or_path]:
        settings["checkpoint"] = ", ".join(dict.fromkeys(names))
    dtypes = {str(p.dtype).removeprefix("torch.") for p in model.parameters()}
    if dtypes:
        settings["dtype"] = ", ".join(sorted(dtypes))
    libraries = ["torch", "transformers"] if parts else ["torch"]
    versions = (f"{name} {sys.modules[name].__version__}" for name in libraries)
    return settings | {"model libraries": ", ".join(versions)}


def describe_extraction(settings: Mapping[str, str], has_words: bool) -> str:
    """Return the sentences that say where the rows of `audit_model` come from."""
    details = [settings.get(key) for key in ("checkpoint", "dtype", "model libraries")]
    aside = f" ({'; '.join(filter(None, details))})" if any(details) else ""
    start = f"We read the layers of a model of the class {settings['model']}{aside}."
    if "positions" in settings:
        start += f" Of each input, we selected the positions {settings['positions']}."
    if "split" in settings:
        start += f" We split each layer's units into equal parts ({settings['split']})."
    pooling = settings.get("pooling", "None")
    if pooling in ("None", "flatten"):
        return start
    parts = "a word's pieces" if has_words else "an input's positions"
    if pooling not in ("mean", "first", "last"):
        return f"{start} We pooled {parts} with the function {pooling}."
    return f"{start} In layers with positions, a row was the {pooling} of {parts}."


def describe_methods(
    probes: ProbeReport, probe: Any, n_controls: int, n_surveyed: int, is_series: bool
) -> str:
    """Return the methods of an audit, with the sample sizes that were really used."""
    return " ".join(_sentences(probes, probe, n_controls, n_surveyed, is_series))


def _sentences(
    probes: ProbeReport, probe: Any, n_controls: int, n_surveyed: int, is_series: bool
) -> Iterator[str]:
    n_layers = len(probes._layers)
    layers = "one layer" if n_layers == 1 else f"{n_layers} layers"
    yield f"We analysed {layers} on {probes.n_samples:,} rows with skrep {__version__}."
    yield f"The design was {probes.design}."
    if probes.cautious is not None:
        yield (
            "Since the rows might have depended on each other, we also probed them as "
            f"{probes.cautious.design}, and report only findings that held in both "
            "readings, with intervals that span both."
        )
    if probe is not None:
        yield f"The probe was {' '.join(repr(probe).split())}."
    else:
        yield (
            "We fitted ridge probes to standardised units, with a logistic readout for "
            "any classes."
        )
        yield "Their penalty was chosen within each training set."
    units = probes._units
    for target in probes._scored_targets:
        metric = probes._metrics[target]
        n_folds = probes.evidence[probes._layers[0], target].sample.n_folds
        folds = "one held-out set" if n_folds == 1 else f"{n_folds} held-out folds"
        title = metric_title(metric)
        yield f"We scored {target} by {title} on {folds}, with {units[target]} in all."

    baselines = ["chance", *(f"“{name}”" for name in probes.baselines)]
    for column, title in {
        "input_score": "the inputs",
        "given_score": "the given columns",
    }.items():
        if not np.isnan(probes.table[column]).all():
            baselines.append(title)
    if probes.n_twins:
        kind = "random ReLU network" if probes.stand_ins else "untrained network"
        baselines.append(f"{probes.n_twins} {kind}{'s' if probes.n_twins > 1 else ''}")
    listed = join_names(baselines, limit=len(baselines))
    yield f"On the same folds, we compared each layer with {listed}."
    if n_controls:
        kind = (
            "shuffled targets"
            if max(probes.table["control"].tolist()) == "shuffle"
            else "a random target for each type"
        )
        tasks = "one control task" if n_controls == 1 else f"{n_controls} control tasks"
        yield f"Each target had {tasks}, with {kind}."
    yield f"Intervals are at {100 * probes.confidence:g}%."
    is_by_signs = probe is None or is_built_in(probe)
    n_draws = Standard(probes.confidence).n_draws
    test = (
        "a randomisation test, which gave the centred target of each block of "
        f"independent units a random sign ({n_draws:,} draws)"
    )
    if is_series:
        test = (
            "a randomisation test on the prewhitened and detrended series, in which "
            f"both random signs on contiguous blocks ({n_draws:,} draws) and circular "
            "shifts had to agree"
        )
    if is_by_signs:
        yield f"We called a layer readable by {test}."
    else:
        yield "We called a layer readable if its score's interval was above chance."
        samples = [cell.sample for cell in probes.evidence.values()]
        if is_series or any(map(has_few_groups, samples)):
            yield f"Since units were few, four fifths of the level went to {test}."
    if not np.isnan(probes.table["given_score"]).all():
        yield "That test was of what a layer added to the given columns."
    how = "the maximum over the table" if is_by_signs else "Bonferroni's method"
    if probes.correction == "fdr":
        how = "Benjamini and Hochberg's method"
    yield (
        f"Those tests were corrected for their number ({len(probes.evidence)}) by "
        f"{how}."
    )
    if probes.n_twins > 1 and not probes.stand_ins:
        yield (
            "Comparisons with the baselines were paired, allowed for the spread "
            "between untrained networks, and were corrected for their number too."
        )
    if n_layers > 1:
        yield (
            "The score of the best layer was corrected for its choice, by choosing on "
            "one half of the held-out predictions and scoring on the other (after "
            "Tsamardinos, Greasidou and Borboudakis, 2018)."
        )
    rows = (
        "all rows" if n_surveyed == probes.n_samples else f"{n_surveyed:,} random rows"
    )
    yield f"Debiased linear CKA, neighbours, PCA and coding rates used {rows}."


def describe_interventions(uses: Mapping[str, InterventionReport]) -> str:
    """Return the sentences that the methods gain from tests of use."""
    report = next(iter(uses.values()))
    edits = {
        "swap": "added the difference of class means that moves a held-out row to "
        "another class",
        "erase": "erased a quantity from the held-out rows by LEACE (Belrose and "
        "others, 2023)",
    }
    made = dict.fromkeys(edits[use.method] for use in uses.values())
    return (
        f"To test use, in one layer at a time we {', or '.join(made)} "
        f"({report.n_test:,} rows). We scored the model against its own unedited "
        f"predictions, and compared that with {report.n_controls} random edits of the "
        "same size."
    )


def describe_texts(has_texts: bool, has_sequences: bool) -> str:
    """Return how texts and sequences were read, each sentence after a space."""
    of_texts = (
        " The inputs were read by a linear probe of the TF-IDF of their words and "
        "pairs of words, capitals included, and of their length, fitted inside each "
        "fold."
    )
    of_sequences = " All measures but the probes took the mean of each sequence."
    return has_texts * of_texts + has_sequences * of_sequences
