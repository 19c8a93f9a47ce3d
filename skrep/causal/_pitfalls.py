"""Caution against an intervention test that edits or reads the wrong values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .._display._results import listing
from .._inputs._arrays import is_tensor
from ..exceptions import Caution
from ..networks._batch import Batch, InputAxis
from ..networks._places import Runner, main_tensor, map_tensors
from ..networks._site import Site
from ..networks._writer import Change, Writer


def unread_layers(
    runner: Runner, pair: Batch, returned: Any, writers: Mapping[str, Writer]
) -> Iterator[Caution]:
    """Yield a caution for layers that can be scrambled without changing `returned`."""
    before = _tensors_in(returned)
    scramble = Change(lambda values: 1 - values.roll(1, -1), [None])
    unread = []
    for name, writer in writers.items():
        with writer.editing(pair, scramble):
            after = _tensors_in(runner.run(pair))
        if before and all(a.equal(b) for a, b in zip(before, after, strict=False)):
            unread.append(name)
    if unread:
        yield (
            Caution(
                "unread_layer",
                f"Overwriting {listing(unread)} changes nothing that the model "
                "returns, so no edit there can have an effect. Of a module that "
                "returns several tensors, only the first is edited; name the input of "
                "the module that reads the other one.",
            )
        )


def _tensors_in(returned: Any) -> list[Any]:
    tensors: list[Any] = []

    def keep(key: str, tensor: Any) -> Any:
        tensors.append(tensor)
        return tensor

    map_tensors(returned, keep)
    return tensors


def padded_outputs(
    batch: Batch, fixed: Collection[InputAxis], returned: Any
) -> Iterator[Caution]:
    """Yield a caution if what `output` gets has positions that are padding."""
    tensor = main_tensor(returned)
    sizes = tensor.shape[1:] if is_tensor(tensor) else ()
    if any(batch.size(a) in sizes and not batch.is_real(a).all() for a in fixed):
        yield (
            Caution(
                "padded_output",
                "The model takes only one length, so its rows keep their padding, and "
                "position -1 of its output may be padding. Give output a second "
                "argument, which gets the rows' numbers, and pick each row's own "
                "position.",
            )
        )


def corners_of_images(batch: Batch, sites: Sequence[Site]) -> Iterator[Caution]:
    """Yield a caution for layers whose last position is only a corner of an image."""
    is_image = all(tensor.ndim > 3 for tensor in batch.tensors.values())
    if names := [site.name for site in sites if is_image and site.position_axes()]:
        yield (
            Caution(
                "image_corner",
                f"In {listing(names)}, positions='last' edits only one corner of the "
                "image. To edit all of it, pass positions='all'.",
            )
        )
