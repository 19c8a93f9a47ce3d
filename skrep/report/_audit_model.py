"""From a model to its audit, in one call."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from inspect import signature
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .._config import config_context
from .._core._device import device_for, is_accelerator
from .._core._memory import memory_limit
from .._core._progress import counting
from .._core._types import Array, Seed
from .._inputs._options import as_seed, check_int
from .._inputs._torch import is_module
from ..exceptions import Caution
from ..networks import random_twin
from ..networks.sites._positions import check_positions, is_all
from ._audit import Audit, audit
from ._methods import describe_extraction, describe_model
from ._subject import Subject, read_subject
from ._use_test import UseTest

# Layers stay in memory, or on the device, up to this share of the memory limit.
SHARE_IN_MEMORY = 1 / 8

NO_INPUTS_TO_PROBE = Caution(
    "inputs_not_probed",
    "The probes have no input baseline, since the inputs are not one small array of "
    "numbers. To compare with simple features of them, pass those as baselines=.",
)


def audit_model(
    model: Any,
    inputs: Any,
    y: Any,
    *,
    layers: Any = None,
    positions: Any = "auto",
    pooling: Any = "mean",
    split: str | int | None = None,
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    n_twins: int = 5,
    output: Callable[..., Any] | None = None,
    random_state: Seed = None,
    verbose: bool = False,
    **audit_options: Any,
) -> Audit:
    """Extract a model's layers and those of untrained twins, and audit them.

    Twins are made one at a time, so memory does not grow with their number. Large
    layers go to a temporary folder, which is removed afterwards.

    Parameters
    ----------
    model : estimator or torch module
        A fitted MLP, alone or at the end of a Pipeline, or any torch module.
    inputs : array-like, dict of them, DataLoader, or list
        What the model takes, as in `extract_layers`. Texts and chats need a
        `tokenizer`, and give a row each. Their words are the input baseline; of chats,
        those of the selected roles. Lists of words give a row for each word; their
        sentences are then the groups, and their lower-cased forms are the types and a
        baseline.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets, as in `probe_layers`. For words, a target may also be a list for
        each sentence.
    layers : str or list of str, default=None
        As in `extract_layers`.
    positions : str, int, array, slice or mapping, default="auto"
        Which tokens to read, as in `extract_layers`. "auto" is "content" for the mean
        over a decoder's tokens, and else "all".
    pooling : str or callable, default="mean"
        How to reduce a row's tokens, frames or pixels, or a word's pieces, as in
        `extract_layers`. With "sequences", the default probe is a `SequenceProbe`.
    split : "heads" or int, default=None
        As in `extract_layers`. It cannot be combined with `output`.
    tokenizer : transformers tokenizer, default=None
        The model's own, if `inputs` holds text.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    n_twins : int, default=5
        The number of untrained twins. Nothing is credited to training with under two.
    output : callable, default=None
        Maps what the model returns to a prediction for each row, as in
        `intervention_test`. Classes are then swapped in each layer, and quantities
        erased, to see where that changes those predictions.
        Several columns are read as scores of
        classes, so return only one of a regressor's. It takes 11 passes for each layer
        and target, and rows must not be words. For an MLP, it needs the ``torch``
        extra, and gets what ``predict_proba`` or a regressor's ``predict`` returns.
    random_state : int, Generator or RandomState, default=None
        The source of all randomness. The seed that was used is in the settings.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.
    **audit_options : dict
        Further arguments of `audit`, such as ``groups`` or ``scoring``.

    Returns
    -------
    Audit
        The findings, the cautions and the numbers behind them.

    See Also
    --------
    audit : The same for layers that you have extracted.

    Examples
    --------
    >>> from skrep import RandomReLUFeatures, audit_model
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(500, random_state=0)
    >>> net = RandomReLUFeatures(64, random_state=0).fit(X)
    >>> table = audit_model(net, X, y[:, 0], random_state=0).probes.table
    >>> table["readable"], table["learned"]
    (array([ True]), array([False]))
    """
    n_twins = check_int(n_twins, "n_twins", 0)
    _check_options(audit_options, pooling)
    reading = {
        "layers": layers,
        "positions": positions,
        "pooling": pooling,
        "split": split,
        "tokenizer": tokenizer,
        "template_options": template_options,
    }
    subject = read_subject(model, inputs, y, reading)
    positions = reading["positions"] = subject.positions
    options = _with_defaults(audit_options, subject)
    seed = as_seed(random_state)
    use_test = None
    if output is not None:
        use_test = UseTest(model, subject, output, reading, options, seed)

    settings = describe_model(model)
    if is_module(model):
        settings["pooling"] = str(getattr(pooling, "__name__", pooling))
    if not is_all(positions):
        names = check_positions(positions, model, tokenizer, template_options).positions
        settings["positions"] = ", ".join(map(str, names))
    if split is not None:
        settings["split"] = str(split)

    # The steps are the network, each twin, the rest of the audit, and each test of use.
    n_steps = n_twins + 2 + (0 if use_test is None else len(use_test.concepts))
    with counting(verbose, "Auditing", n_steps) as advance:
        result = _audit_with_twins(model, subject, n_twins, options, seed, advance)
        extraction = describe_extraction(settings, subject.has_words)
        result = replace(
            result,
            settings=settings | result.settings,
            methods=f"{extraction} {result.methods}",
        )
        if use_test is not None:
            result = use_test.add_to(result, advance)
    cautions = [
        NO_INPUTS_TO_PROBE if caution.code == "no_inputs" else caution
        for caution in result.cautions
    ]
    return replace(result, cautions=cautions)


def _check_options(audit_options: dict[str, Any], pooling: Any) -> None:
    """Refuse a wrong option before any layer is extracted."""
    allowed = set(signature(audit).parameters) - {"random_layers"}
    if unknown := sorted(set(audit_options) - allowed):
        raise TypeError(f"audit_model got unexpected arguments: {unknown}.")
    if isinstance(pooling, str) and pooling == "tokens":
        raise ValueError(
            "pooling='tokens' gives several rows for each input. For a row for each "
            "word, pass lists of words and a tokenizer."
        )


def _with_defaults(given: dict[str, Any], subject: Subject) -> dict[str, Any]:
    """Return the options of `audit`: the user's, over those that the inputs imply."""
    options = {"n_random": 0, **subject.options, **given}
    if "baselines" in subject.options:
        options["baselines"] = subject.options["baselines"] | (
            given.get("baselines") or {}
        )
    if isinstance(options.get("cv"), Iterator):  # the tests of use need it again
        options["cv"] = list(options["cv"])
    return options


def _device_for_layers(model: Any) -> Any:
    """Return the device on which to probe a model's layers, or None for NumPy."""
    weight = next(model.parameters(), None) if is_module(model) else None
    is_there = (
        weight is not None and not weight.is_meta and is_accelerator(weight.device)
    )
    return device_for(weight if is_there else None)


def _audit_with_twins(
    model: Any,
    subject: Subject,
    n_twins: int,
    options: dict[str, Any],
    seed: int,
    advance: Callable[[], Any],
) -> Audit:
    """Extract the layers, and audit them beside twins that are made one at a time."""
    with TemporaryDirectory(prefix="skrep-", ignore_cleanup_errors=True) as folder:
        device = _device_for_layers(model)
        try:
            with config_context(memory_gib=SHARE_IN_MEMORY * memory_limit() / 2**30):
                layers = subject.extract(model, out=device)
            is_small = True
        except MemoryError:  # which the first batch shows
            layers = subject.extract(model, out=Path(folder, "model"))
            is_small = False
        advance()

        def twins() -> Iterator[dict[str, Array]]:
            # Seeds of their own keep the twins apart from a model made with `seed`.
            for number, rng in enumerate(np.random.default_rng(seed).spawn(n_twins)):
                out = device if is_small else Path(folder, f"twin-{number}")
                yield _layers_of_twin(model, subject, rng, out)
                advance()
                workers_may_read = options.get("n_jobs") not in (None, 1)
                if not (is_small or workers_may_read):
                    rmtree(out, ignore_errors=True)

        random_layers = twins() if n_twins else None
        result = audit(
            layers, subject.y, random_layers=random_layers, random_state=seed, **options
        )
        del layers  # Windows cannot remove files that are still mapped
    advance()
    return result


def _layers_of_twin(
    model: Any, subject: Subject, rng: np.random.Generator, out: Any
) -> dict[str, Array]:
    twin = random_twin(model, random_state=rng)
    with config_context(silence="all"):  # the model itself has given the same cautions
        return subject.extract(twin, out=out)
