"""Generate text under edits, with the same random numbers for each of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from .._core._types import Array
from .._inputs._arrays import unwrap
from .._inputs._labels import as_array
from .._inputs._torch import is_hugging_face
from ..networks.running._batch import Batch
from ..networks.running._hooks import experimenting
from ..networks.sites._pooling import widened


class Continuations(NamedTuple):
    """What a model has generated for some rows."""

    texts: list[Any]  # or without a tokenizer, lists of ids
    divergences: Array  # the mean over each row's tokens


class Stops:
    """Stands for some stopping criteria, and notes when they end each row.

    Without an end token, ``generate`` goes on with such a row until all have ended.
    """

    def __init__(self, criteria: Sequence[Any]) -> None:
        from transformers import StoppingCriteriaList

        self._criteria = StoppingCriteriaList(criteria)
        self._by_length: dict[int, Array] = {}

    def __call__(self, ids: Any, scores: Any, **options: Any) -> Any:
        is_done = self._criteria(ids, scores, **options)
        self._by_length[ids.shape[1]] = unwrap(is_done)
        return is_done

    def flags(self, n_rows: int, n_places: int) -> Array:
        """Return whether each row has ended at each place, as (n_rows, n_places)."""
        is_done = np.zeros((n_rows, n_places), dtype=bool)
        for length, of_rows in self._by_length.items():
            is_done[:, length - 1 : length] = of_rows[:, None]
        return is_done


class Continuer:
    """Calls ``generate`` with a user's options."""

    def __init__(self, model: Any, tokenizer: Any, options: Any, seed: int) -> None:
        if not isinstance(options, Mapping):
            raise TypeError(
                "generate must be a dict of options, such as {'max_new_tokens': 20}; "
                f"got {options!r}."
            )
        if not (is_hugging_face(model) and model.can_generate()) and not hasattr(
            model, "peft_config"
        ):
            raise TypeError("generate= needs a transformers model that can generate.")
        self.model = model
        self.tokenizer = tokenizer
        self.options = dict(options)
        self.seed = seed
        if tokenizer is not None and self._option("stop_strings"):
            self.options.setdefault("tokenizer", tokenizer)
        self._criteria = list(self.options.get("stopping_criteria") or ())
        if self._option("stop_strings") and "tokenizer" in self.options:
            from transformers import StopStringCriteria

            strings = self._option("stop_strings")
            self._criteria.append(
                StopStringCriteria(self.options["tokenizer"], strings)
            )
        for name in ("num_beams", "num_return_sequences"):
            if self._option(name) not in (None, 1):
                raise ValueError(f"generate must give each row one text, so {name}=1.")

    def _option(self, name: str) -> Any:
        configs = (self.options.get("generation_config"), self.model.generation_config)
        values = (getattr(config, name, None) for config in configs)
        return self.options.get(name, next((v for v in values if v is not None), None))

    def __call__(self, batch: Batch) -> Continuations:
        """Generate for rows of one length, under any edits that are in force."""
        import torch

        inputs = {key or "input_ids": t for key, t in batch.tensors.items()}
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        options = self.options | {
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        stops = Stops(self._criteria)
        if self._criteria:
            options["stopping_criteria"] = [stops]
        is_sampled = self._option("do_sample")
        with _sharing_noise(self.seed, batch.rows) if is_sampled else nullcontext():
            generated = self.model.generate(**inputs, **batch.shared, **options)
        new = unwrap(generated.sequences[:, -len(generated.logits) :])
        ends = self._option("eos_token_id")
        is_end = np.isin(new, as_array([] if ends is None else ends))
        is_last = is_end | stops.flags(*generated.sequences.shape)[:, -new.shape[1] :]
        is_after_end = is_last.cumsum(axis=1) - is_last > 0
        texts = [
            ids[~is_cut].tolist()
            for ids, is_cut in zip(new, is_after_end | is_end, strict=True)
        ]
        if self.tokenizer is not None:
            texts = self.tokenizer.batch_decode(texts, skip_special_tokens=True)

        unedited = self._unedited_logits(inputs, generated.sequences, new.shape[1])
        by_token = [
            divergence(widened(after).log_softmax(-1), widened(before).log_softmax(-1))
            for after, before in zip(generated.logits, unedited.unbind(1), strict=True)
        ]
        by_row = np.average(np.transpose(by_token), axis=1, weights=~is_after_end)
        return Continuations(texts, by_row)

    @experimenting()
    def _unedited_logits(
        self, inputs: dict[str, Any], sequences: Any, n_new: int
    ) -> Any:
        """Return what the model would predict for each new token, without the edits."""
        read = sequences[:, :-1]
        if self.model.config.is_encoder_decoder:
            inputs = {k: t for k, t in inputs.items() if not k.startswith("decoder_")}
            return self.model(**inputs, decoder_input_ids=read).logits[:, -n_new:]
        mask = read.new_ones(read.shape)
        return self.model(input_ids=read, attention_mask=mask).logits[:, -n_new:]


def divergence(after: Any, before: Any) -> Array:
    """Return the KL divergence of two sets of log-probabilities, on the last axis."""
    terms = (after.exp() * (after - before)).masked_fill(after.isneginf(), 0)
    return unwrap(terms.sum(-1).clamp(min=0))


@contextmanager
def _sharing_noise(seed: int, rows: Array) -> Iterator[None]:
    """Draw each token by the Gumbel-max trick, with noise of its input and its step.

    A row then gets the same random numbers in any batch and under any edit.
    """
    import torch

    distinct, places = np.unique(rows, return_inverse=True)
    sources = [np.random.default_rng([seed, row]) for row in distinct]

    class SharedNoise(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self,
            function: Callable[..., Any],
            types: Any,
            args: Any = (),
            kwargs: Any = None,
        ) -> Any:
            if function is not torch.multinomial or len(args[0]) != len(rows):
                return function(*args, **(kwargs or {}))
            chances = widened(args[0])
            noise = np.array(
                [rng.exponential(size=chances.shape[1]) for rng in sources]
            )
            return (chances / chances.new_tensor(noise[places])).argmax(1, keepdim=True)

    with SharedNoise():
        yield
