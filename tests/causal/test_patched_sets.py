from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skrep import patching_test

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BLOCKS = [f"transformer.h.{i}.attn.c_proj" for i in range(3)]
LAYERS = [f"{block}:input" for block in BLOCKS]
IDENTITY = torch.nn.Sequential(torch.nn.Identity())
PLANTED = {"layers": "0", "layout": "batch,position,unit", "random_state": 0}

pytestmark = pytest.mark.filterwarnings("ignore:The mean outputs:skrep.SkrepWarning")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=16, n_layer=3, n_head=4, initializer_range=0.3
    )
    return transformers.GPT2LMHeadModel(config).eval()


def output(out):
    return out.logits[:, -1, 1] - out.logits[:, -1, 2]


@torch.no_grad()
def plain_run(model, ids, edit):
    """Run one row, with ``edit(block's number, tensor)`` on each block's heads."""
    with ExitStack() as stack:
        for i, name in enumerate(BLOCKS):
            hook = partial(lambda i, module, args: edit(i, args[0]), i)
            stack.enter_context(
                model.get_submodule(name).register_forward_pre_hook(hook)
            )
        return output(model(torch.tensor([ids]))).item()


def plain_changes(model, inputs, sources, is_patched):
    """Patch where ``is_patched[block, position, head]``, from sources or from means."""

    def states(ids):
        kept = []
        return plain_run(model, ids, lambda i, x: kept.append(x[0].clone())), kept

    before, own = zip(*map(states, inputs), strict=True)
    if sources is None:
        means = [
            torch.nested.nested_tensor([row[i] for row in own], layout=torch.jagged)
            .to_padded_tensor(torch.nan)
            .nanmean(0)
            for i in range(3)
        ]
        after, theirs = np.array(before) + 1, [means] * len(inputs)
    else:
        after, theirs = zip(*map(states, sources), strict=True)

    def edit(values, i, x):
        where = torch.tensor(is_patched[i, : x.shape[1]]).repeat_interleave(4, 1)
        return values[i][: x.shape[1]].where(where, x)

    patched = [
        plain_run(model, ids, partial(edit, values))
        for ids, values in zip(inputs, theirs, strict=True)
    ]
    return (np.mean(patched) - np.mean(before)) / (np.mean(after) - np.mean(before))


def padded(rows):
    mask = np.arange(6) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, dtype=int)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": 1 * mask}


@pytest.mark.parametrize("complement", [False, True])
@pytest.mark.parametrize("uses_means", [False, True])
@pytest.mark.parametrize("cells", ["heads", "positions", "both"])
def test_sets_equal_plain_hooks(model, rng, cells, uses_means, complement):
    lengths = [6, 4, 6, 5, 4, 6, 6]
    inputs, sources = (
        [rng.integers(30, size=n).tolist() for n in lengths] for _ in "ab"
    )
    is_patched = np.zeros((3, 6, 4), dtype=bool)
    if cells == "heads":
        members, options = [(LAYERS[0], 1), (LAYERS[2], 3)], {"split": "heads"}
        is_patched[0, :, 1] = is_patched[2, :, 3] = True
    elif cells == "positions":
        members, options = [(LAYERS[0], 2), (LAYERS[2], 5)], {}
        is_patched[0, 2] = is_patched[2, 5] = True
    else:
        members = [(LAYERS[0], 3, 1), (LAYERS[2], 0)]
        options = {"split": "heads", "positions": "each"}
        is_patched[0, 3, 1] = is_patched[2, :, 0] = True
    sets = {"some": members, "more": [*members, LAYERS[1]]}
    table = patching_test(
        model,
        padded(inputs),
        "mean" if uses_means else padded(sources),
        output=output,
        layers=LAYERS,
        sets=sets,
        complement=complement,
        n_controls=0,
        batch_size=3,
        **options,
    ).table
    with_layer = is_patched | (np.arange(3) == 1)[:, None, None]
    expected = [
        plain_changes(
            model, inputs, None if uses_means else sources, where ^ complement
        )
        for where in (is_patched, with_layer)
    ]
    assert table["set"].tolist() == ["some", "more"]
    assert_allclose(table["change" if uses_means else "recovered"], expected, atol=1e-4)


def test_a_map_of_means_equals_plain_hooks(model, rng):
    inputs = [rng.integers(30, size=n).tolist() for n in [6, 4, 6, 5, 4, 6, 6]]
    options = {"output": output, "layers": LAYERS, "split": "heads", "random_state": 0}
    report = patching_test(model, padded(inputs), "mean", **options)
    cells = np.eye(12, dtype=bool).reshape(12, 3, 1, 4).repeat(6, axis=2)
    table = report.table
    expected = [plain_changes(model, inputs, None, where) for where in cells]
    assert_allclose(table["change"], expected, atol=1e-5)
    assert_allclose(table["effect"], table["change"] - table["random_change"])
    assert (table["effect_low"] < table["effect"]).all()
    assert np.isnan(report.source_output)


@pytest.fixture
def planted():
    inputs, noise = torch.randn(2, 40, 12, 2, generator=torch.manual_seed(0))
    return IDENTITY, inputs, noise + 3


def two_and_one_against(out):
    return out[:, 0, 0] + out[:, 1, 0] - out[:, 2, 0] / 2


SETS = {
    "circuit": [("0", 0), ("0", 1)],
    "idle": [("0", 5), ("0", 6)],
    "against": [("0", 2)],
}


@pytest.mark.parametrize("complement", [False, True])
def test_only_a_set_beyond_all_random_ones_has_a_verdict(planted, complement, pyplot):
    options = {"sets": SETS, "complement": complement, **PLANTED}
    report = patching_test(*planted, output=two_and_one_against, **options)
    table = report.table
    assert table["used"].tolist() == [True, False, False]
    assert table["opposes"].tolist() == [False, False, True]
    assert table["size"].tolist() == [2, 2, 1]
    assert table["n_random"].tolist() == [59, 5, 59]
    assert (table["random_recovered_low"] <= table["random_recovered"]).all()
    assert [t.get_text() for t in report.plot().get_yticklabels()] == list(SETS)
    assert "other pairs" in repr(report)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_mean_that_lowers_the_output_shows_use_in_any_unit(planted, unit):
    table = patching_test(
        *planted[:2],
        "mean",
        output=lambda out: unit * two_and_one_against(out**2),
        **PLANTED,
    ).table
    assert np.flatnonzero(table["change"]).tolist() == [0, 1, 2]
    assert np.flatnonzero(table["used"]).tolist() == [0, 1]
    assert np.flatnonzero(table["opposes"]).tolist() == [2]


def test_another_word_as_sources_is_refused(planted):
    with pytest.raises(ValueError, match=r"sources.*'mean'"):
        patching_test(*planted[:2], "zero", output=two_and_one_against)


def test_a_set_of_all_cells_is_undecided(planted):
    options = {"output": two_and_one_against, "layout": PLANTED["layout"]}
    report = patching_test(*planted, sets={"all": ["0"]}, **options)
    assert report.table["recovered"] == pytest.approx(1)
    assert report.table["undecided"].all()
    assert "no random rivals" in repr(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sets": [("0", 1)]}, "must map names"),
        ({"sets": {"a": "0"}}, "list of members"),
        ({"sets": {"a": []}}, "is empty"),
        ({"sets": {"a": ("0", 1)}}, "expected a layer's name"),
        ({"sets": {"a": ["1"]}}, "the study has"),
        ({"sets": {"a": [("0", -1)]}}, "no position -1"),
        ({"sets": {"a": [("0", 1, 0)]}}, "Heads need split="),
        ({"sets": {"a": ["0"]}, "screen": 3}, "cannot go with sets"),
        ({"complement": True}, "needs sets="),
    ],
)
def test_unclear_sets_are_refused(planted, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        patching_test(*planted, output=two_and_one_against, **PLANTED, **options)


def test_the_report_says_how_many_pairs_a_verdict_would_take():
    def study(n_pairs):
        sources = torch.zeros(n_pairs, 100, 16)
        sources[:, :2, 0] = torch.tensor([[0.3, 1.7], [1.7, 0.3]]).repeat(
            n_pairs // 2, 1
        )
        inputs = torch.randn(sources.shape, generator=torch.manual_seed(0)) / 100
        return patching_test(
            IDENTITY,
            inputs,
            inputs + sources,
            output=lambda out: out[:, :2, 0].sum(1),
            **PLANTED,
        )

    few = study(10)
    assert not few.table["used"].any()
    n_needed = int(few.notes[-1].split("about ")[1].split()[0])
    assert 12 < n_needed < 40
    assert study(n_needed + n_needed % 2).table["used"][:2].all()


def test_a_map_is_labelled_with_the_first_inputs_tokens(model, pyplot):
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: i for i, word in enumerate(["pad", "a", "$b$", "c", "d"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="pad"
    )
    report = patching_test(
        model,
        ["a $b$", "c c d", "d a"],
        ["c $b$", "a c d", "c a"],
        tokenizer=tokenizer,
        output=output,
        layers=LAYERS[0],
        n_controls=0,
    )
    assert report.table["token"].tolist() == ["a", "$b$", "d"]
    ticks = [tick.get_text() for tick in report.plot().get_xticklabels()]
    assert ticks == ["0 a", r"1 \$b\$", "2 d"]
