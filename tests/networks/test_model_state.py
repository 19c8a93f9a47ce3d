"""Compiled, adapted and shared models, and what is left of a block afterwards."""

import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skrep import extract_layers, intervene, random_twin, watch

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
nn = torch.nn

SHARED = runpy.run_path(str(Path(__file__).with_name("test_positions.py")))
language_model, padded = SHARED["language_model"], SHARED["padded"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2)).requires_grad_(
        False
    )


def assert_untouched(model):
    for module in model.modules():
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
        assert module.training
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("how", ["model", "in place", "block"])
def test_a_compiled_model_that_has_run_is_read_and_edited(how):
    plain, x = nn.Sequential(network().eval()), torch.randn(5, 3)
    model, layer = deepcopy(plain), "0.0"
    if how == "model":
        model = torch.compile(model, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    else:
        model[0], layer = torch.compile(model[0], backend="eager"), "0._orig_mod.0"
    before = model(x)
    assert_allclose(
        extract_layers(model, x, layers=layer)[layer], plain[0][0](x), atol=1e-6
    )
    with intervene(model, layer, np.ones(4)):
        assert_allclose(model(x), plain[0][2](plain[0][0](x) + 1), atol=1e-6)
    assert model(x).equal(before)


@pytest.mark.slow
def test_every_step_is_edited_after_generate_has_compiled_them():
    model, ids = language_model(), torch.tensor([[3, 4, 5]])
    config = hf.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    options = SHARED["STEPS"] | {
        "cache_implementation": "static",
        "compile_config": config,
    }
    plain = model.generate(ids, **options)
    with intervene(model, "hidden_2", 1e3 * model.lm_head.weight[7]):
        assert model.generate(ids, **options)[0, 3:].tolist() == [7] * 4
    assert model.generate(ids, **options).equal(plain)


def test_threads_that_share_a_model_get_their_own_values():
    model, barrier = network(), threading.Barrier(2)
    inputs = torch.randn(2, 40, 3)
    expected = model[2](model[0](inputs))

    def work(i):
        barrier.wait()
        for _ in range(15):
            found = extract_layers(model, inputs[i], batch_size=4 + i)["2"]
            assert_allclose(found, expected[i], atol=1e-6)
            with intervene(model, "2", [i, i]):
                found = extract_layers(model, inputs[i], batch_size=8)["2"]
            assert_allclose(found, expected[i] + i, atol=1e-6)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))
    finally:
        sys.setswitchinterval(interval)
    assert_untouched(model)


def test_a_block_reaches_a_thread_that_generates_for_it():
    model, ids = language_model(), torch.tensor([[3, 4, 5]])
    with (
        intervene(model, "hidden_2", 1e3 * model.lm_head.weight[7], positions="last"),
        watch(model, "hidden_1", positions="generated") as seen,
        ThreadPoolExecutor(1) as pool,
    ):
        found = pool.submit(model.generate, ids, **SHARED["STEPS"]).result()
    assert found[0, 3:].tolist() == [7] * 4
    assert len(seen["hidden_1"][0]) == 3


@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
def test_an_interrupt_while_any_hook_is_added_leaves_none(monkeypatch):
    model, x = network(), torch.randn(4, 3)
    countdown = [0]

    def interrupted(register):
        def register_and_interrupt(*args, **kwargs):
            handle = register(*args, **kwargs)
            countdown[0] -= 1
            if not countdown[0]:
                raise KeyboardInterrupt
            return handle

        return register_and_interrupt

    for name in ("register_forward_hook", "register_forward_pre_hook"):
        monkeypatch.setattr(nn.Module, name, interrupted(getattr(nn.Module, name)))
    for number in range(1, 200):
        countdown[0] = number
        with suppress(KeyboardInterrupt), intervene(model, "0", np.ones(4)):
            model(x)
        assert_untouched(model)
        if countdown[0] > 0:
            break
    assert 10 < number < 199


@pytest.mark.parametrize(
    ("library", "version"),
    [(torch, "2.5.1+cpu"), (hf, "4.56.2")],
    ids=["torch", "transformers"],
)
def test_a_library_that_is_too_old_is_named(monkeypatch, library, version):
    model = network()
    monkeypatch.setattr(sys.modules[library.__name__], "__version__", version)
    with pytest.raises(ImportError, match=f"needs {library.__name__} .* or later"):
        extract_layers(model, torch.ones(2, 3))


def assert_is_base_twin(model, dtype):
    twin = random_twin(model, random_state=0)
    expected = random_twin(language_model().to(dtype), random_state=0)
    assert {tensor.dtype for tensor in twin.parameters()} == {dtype}
    found, expected = (
        extract_layers(network, padded("left"), layers="hidden_2", pooling="last")[
            "hidden_2"
        ]
        for network in (twin, expected)
    )
    assert_allclose(found, expected)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_the_twin_of_a_lora_model_is_of_its_base(is_wrapped):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"]
    )
    model = peft.get_peft_model(language_model().bfloat16(), config)
    assert_is_base_twin(model if is_wrapped else model.get_base_model(), torch.bfloat16)
    layer = "base_model.model.model.layers.0.self_attn.o_proj:input"
    assert len(extract_layers(model, padded("left"), layers=layer, split="heads")) == 2


@pytest.mark.parametrize("packed", [torch.uint8, torch.float8_e4m3fn])
def test_the_twin_of_a_quantised_model_has_plain_weights(packed):
    model = language_model().bfloat16()
    model.config.quantization_config = {"quant_method": "packed"}
    for module in model.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(
                torch.zeros(5, 1).to(packed), requires_grad=False
            )
            module.scales = nn.Parameter(torch.ones(2000))
    assert_is_base_twin(model, torch.bfloat16)


def test_a_half_precision_twin_is_never_whole_in_float32(monkeypatch):
    model = language_model().bfloat16()
    shares = []
    finish = type(model).post_init

    def share_in_float32(twin):
        sizes = [(p.numel(), p.dtype == torch.float32) for p in twin.parameters()]
        shares.append(np.average([s[1] for s in sizes], weights=[s[0] for s in sizes]))

    def post_init(twin):
        share_in_float32(twin)
        finish(twin)
        share_in_float32(twin)

    monkeypatch.setattr(type(model), "post_init", post_init)
    twin = random_twin(model, random_state=0)
    assert shares == [0, 0]
    assert not any("_init_weights" in vars(module) for module in twin.modules())

    # The weights are those of a float32 twin, rounded.
    wide = random_twin(model.float(), random_state=0)
    for narrow, drawn in zip(twin.parameters(), wide.parameters(), strict=True):
        assert torch.equal(narrow, drawn.bfloat16())
