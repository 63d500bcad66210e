"""use_jitops, against the stock models."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jitops.families.attention import table as attention_table
from jitops.families.attention.call import BIAS
from jitops.families.attention.paged import tables as paged_tables

from support.models import VOCABULARY, assert_as_accurate, models_of

transformers = pytest.importorskip("transformers", minversion="5.17")
BATCH, LENGTH = 3, 30


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def inputs_of(layout, device):
    tokens = torch.randint(1, VOCABULARY, (BATCH, LENGTH), device=device)
    inputs, mask = {"input_ids": tokens}, torch.ones_like(tokens)
    if layout == "packed":
        lengths = [[LENGTH], [17, 1, 12], [4, 26]]
        inputs["position_ids"] = torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths]).to(
            device
        )
    elif layout != "plain":
        mask[0, :7] = 0
        if layout != "left":
            mask[1, -9:] = 0
        if layout == "holes":
            mask[1:, 14:18] = 0
        inputs["attention_mask"] = mask
    return inputs


def check_training(models, inputs, forward=None):
    weights = torch.randn(
        *inputs["input_ids"].shape, VOCABULARY, device=inputs["input_ids"].device
    ).bfloat16()
    results = []
    for model, call in zip(models, [*models[:2], models[2] if forward is None else forward], strict=True):
        logits = call(**inputs, use_cache=False).logits
        if (mask := inputs.get("attention_mask")) is not None:
            logits = logits * mask[..., None]
        # The terms of these biases' gradients cancel, which leaves rounding and little else.
        trained = {
            name: x
            for name, x in model.named_parameters()
            if not name.endswith(("k_proj.bias", "key.bias", "router.bias"))
        }
        gradients = torch.autograd.grad(logits, list(trained.values()), weights.to(logits.dtype))
        results.append({"logits": logits.detach(), **dict(zip(trained, gradients, strict=True))})
    exact, stock, ours = results
    for name in exact:
        if exact[name].numel() >= 16:
            assert_as_accurate(exact[name], stock[name], ours[name], name)
        else:  # the stock model may have so few numbers right by luck
            allowed = max(2 * (stock[name] - exact[name]).norm(), 0.05 * exact[name].norm())
            assert (ours[name] - exact[name]).norm() <= allowed, name


class Ops(TorchDispatchMode):
    """Notes whether attention gets a bias, and whether the host reads a tensor."""

    def __init__(self):
        super().__init__()
        self.biases, self.reads = [], 0

    def __torch_dispatch__(self, op, _, arguments=(), keywords=None):
        if op.name() in ("jitops::attention", "jitops::attention_with_lse"):
            self.biases.append(arguments[BIAS] is not None)
        self.reads += op.name() in ("aten::_local_scalar_dense", "aten::nonzero")
        return op(*arguments, **(keywords or {}))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(("llama", layout) for layout in ("plain", "holes", "packed")),
        *(("mistral", layout) for layout in ("plain", "padded", "holes")),
        *(
            (name, "padded")
            for name in ("qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "cohere", "doge")
        ),
        *((name, "packed") for name in ("gemma2", "gpt_oss")),
        ("bert", "holes"),
        ("modernbert", "padded"),
    ],
)
def test_training(device, name, layout):
    with attention_table.watching() as taken:
        check_training(models_of(name, device), inputs_of(layout, device))
    assert [direction for direction, _ in taken] == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.parametrize(("name", "layout"), [("llama", "holes"), ("gemma3_text", "padded")])
def test_padding_is_no_bias_and_needs_no_wait(device, name, layout):
    ours, inputs = models_of(name, device)[2], inputs_of(layout, device)
    with Ops() as seen, torch.no_grad():
        ours(**inputs)
    assert seen.biases == [False] * 2
    assert seen.reads == (name != "llama")  # a window's mask is searched for holes


def test_the_logits_at_padding_are_those_of_stock_sdpa(device):
    models, inputs = models_of("mistral", device), inputs_of("padded", device)
    for model in models[:2]:
        model.set_attn_implementation("sdpa")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        logits = [model(**inputs).logits[inputs["attention_mask"] == 0] for model in models]
    assert_as_accurate(*logits, "logits")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"), [("llama", "plain"), ("gemma3_text", "padded"), ("qwen2", "packed")]
)
def test_compiled_training(device, name, layout):
    torch.compiler.reset()
    models = models_of(name, device)
    compiled = torch.compile(
        models[2], fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    with attention_table.watching() as taken:
        check_training(models, inputs_of(layout, device), compiled)
    assert len(taken) == 4


def check_generation(models, inputs, **options):
    steps = 4
    generated = models[2].generate(
        **inputs,
        **options,
        min_new_tokens=steps,
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    exact, stock = (model(generated.sequences[:, :-1], **whole).logits[:, -steps:] for model in models[:2])
    assert_as_accurate(exact, stock, torch.stack(generated.logits, 1), "logits")


@pytest.mark.parametrize(
    ("name", "layout", "cache"),
    [
        *(("llama", layout, cache) for layout in ("plain", "left") for cache in ("dynamic", "static")),
        ("mistral", "plain", "static"),
        ("qwen2", "left", "dynamic"),
        ("gemma3_text", "left", "static"),
        ("gpt_oss", "left", "dynamic"),
    ],
)
def test_generation(device, name, layout, cache):
    models, inputs = models_of(name, device), inputs_of(layout, device)
    with Ops() as seen, attention_table.watching() as dense, paged_tables.watching() as paged:
        check_generation(models, inputs, cache_implementation=cache, disable_compile=True)
    assert len(dense) + len(paged) == 2 * 4 and not any(seen.biases)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "left"])
def test_compiled_generation(device, layout):
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        config.backend, config.mode, config._compile_all_devices = "aot_eager", None, True
    models = models_of("llama", device)
    for _ in range(2):  # the second finds a cache that was used
        check_generation(
            models, inputs_of(layout, device), cache_implementation="static", compile_config=config
        )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("layout", ["plain", "holes"])
def test_a_prompt_in_pieces(device, layout, cache):
    models, inputs = models_of("qwen2", device), inputs_of(layout, device)
    mask, config = inputs.get("attention_mask"), models[2].config
    past = (
        transformers.StaticCache(config, LENGTH + 5)
        if cache == "static"
        else transformers.DynamicCache(config=config)
    )
    pieces = []
    with torch.no_grad():
        for first, end in ((0, 5), (5, 10), (10, 19), (19, 20), (20, LENGTH)):
            so_far = None if mask is None else mask[:, :end]
            pieces.append(models[2](inputs["input_ids"][:, first:end], so_far, None, past).logits)
        logits = [*(model(**inputs).logits for model in models[:2]), torch.cat(pieces, 1)]
    assert_as_accurate(*(x if mask is None else x[mask == 1] for x in logits), "logits")


def test_a_collators_offsets_separate_sequences_beside_a_cache(device):
    models, inputs = models_of("mistral", device), inputs_of("packed", device)
    inputs = {name: x.view(1, -1) for name, x in inputs.items()}
    offsets = torch.tensor([0, 30, 47, 48, 60, 64, 90], dtype=torch.int32, device=device)
    ours = models[2](**inputs, use_cache=True, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_as_accurate(*(model(**inputs, use_cache=False).logits for model in models[:2]), ours, "logits")


def test_a_collators_offsets_are_not_ignored_beside_a_mask(device):
    ours, tokens = models_of("llama", device)[2], inputs_of("plain", device)["input_ids"][:1]
    offsets, mask = torch.tensor([0, 17, LENGTH], dtype=torch.int32, device=device), torch.ones_like(tokens)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    assert torch.equal(ours(tokens, mask, **packing).logits, ours(tokens, **packing).logits)
    mask[0, 0] = 0
    with pytest.raises(ValueError, match="cu_seq_lens_q goes with no static cache and no attention_mask"):
        ours(tokens, mask, **packing)


def test_every_model_in_a_wrapper_is_served():
    from jitops.integrations.transformers import use_jitops

    both = use_jitops(torch.nn.ModuleList(models_of(name, "cpu")[1] for name in ("llama", "t5")), quiet=True)
    configs = [part.config for part in both.modules() if isinstance(part, transformers.PreTrainedModel)]
    assert {config._attn_implementation for config in configs} == {"jitops"}


def test_a_mask_of_all_pairs_is_obeyed(device):
    models, inputs = models_of("llama", device), inputs_of("plain", device)
    hidden = (torch.rand(BATCH, 1, LENGTH, LENGTH, device=device) < 0.5) & ~torch.eye(
        LENGTH, device=device
    ).bool()
    logits = [
        model(**inputs, attention_mask=hidden.to(model.dtype) * torch.finfo(model.dtype).min).logits
        for model in models
    ]
    assert_as_accurate(*logits, "logits")


@pytest.mark.parametrize(
    ("name", "layout"), [("mistral", "packed"), ("gemma2", "padded"), ("gpt_oss", "plain")]
)
def test_a_float32_model_attends_in_torch(device, name, layout):
    (exact, _, ours), inputs = models_of(name, device), inputs_of(layout, device)
    used = inputs.get("attention_mask", inputs["input_ids"]) > 0
    actual, expected = (model(**inputs, use_cache=False).logits[used] for model in (ours.float(), exact))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["t5", "nllb-moe"])  # the latter's causal layers do not say that they are
def test_an_encoder_and_a_decoder(device, name):
    models, inputs = models_of(name, device), inputs_of("padded", device)
    targets, past, steps = inputs["input_ids"][:, :6], None, []
    with torch.no_grad():
        for first, end in ((0, 5), (5, 6)):
            result = models[2](**inputs, decoder_input_ids=targets[:, first:end], past_key_values=past)
            past, steps = result.past_key_values, [*steps, result.logits]
        expected = [model(**inputs, decoder_input_ids=targets).logits for model in models[:2]]
    assert_as_accurate(*expected, torch.cat(steps, 1), "logits")


@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
def test_a_mask_acts_as_the_additive_one_and_moves(layout):
    masks, inputs = [], inputs_of(layout, "cpu")
    for model in models_of("mistral", "cpu")[1:]:
        embeddings = torch.empty(BATCH, LENGTH, 0, dtype=torch.bfloat16)
        arguments = model.config, embeddings, inputs.get("attention_mask"), None, inputs.get("position_ids")
        masks.append(transformers.masking_utils.create_sliding_window_causal_mask(*arguments))
    stock, ours = masks
    assert not isinstance(ours.to("cpu"), torch.Tensor) and ours.to("meta").pairs().is_meta
    for use in (
        lambda x: x[:, 0],
        lambda x: stock + x,
        lambda x: x.float(),
        lambda x: x == 0,
        lambda x: x < 0,
        lambda x: 1.0 - x * 0.5,
        lambda x: x + x,
        lambda x: torch.cat([x, x]),
    ):
        assert torch.equal(use(ours), use(stock))


def test_tokens_that_look_ahead_are_not_taken_for_packed_sequences():
    config, blocks = models_of("llama", "cpu")[2].config, torch.tensor([[-1, 0, 0, 0, -1]])

    def mask():
        arguments = config, torch.empty(1, 5, 0), None, None, torch.tensor([[0, 1, 2, 3, 0]])
        found = transformers.masking_utils.create_causal_mask(*arguments, block_sequence_ids=blocks)
        return found if isinstance(found, torch.Tensor) else found.offsets

    assert (mask()[0, 0, 1] == 0).tolist() == [True] * 4 + [False]
    try:
        assert torch.equal(torch.compile(mask, fullgraph=True, backend="eager")(), mask())
    except NotImplementedError as error:  # where transformers adds the packing last
        assert "give this compiled model an attention_mask" in str(error)


def test_autocast_and_checkpointing(device):
    models = [model.train() for model in models_of("llama", device)]
    models[2].float().gradient_checkpointing_enable()
    mixed = torch.autocast(device, torch.bfloat16)(models[2])
    with attention_table.watching() as taken:
        check_training(models, inputs_of("padded", device), mixed)
    assert [direction for direction, _ in taken] == ["forward"] * 2 + ["forward", "backward"] * 2


def test_it_says_what_it_swapped_and_leaves_other_models_alone(capsys):
    from jitops.integrations.transformers import swaps_in, use_jitops

    _, stock, ours = models_of("gemma3_text", "cpu")
    assert use_jitops(ours) is ours
    assert "attention, RoPE in 2 Gemma3Attention, norm in 13 Gemma3RMSNorm" in capsys.readouterr().err
    assert swaps_in(ours)["activation"] == {"Gemma3MLP": 2} and not swaps_in(stock)
    assert (
        list(ours.state_dict()) == list(stock.state_dict())
        and ours.config.to_dict() == stock.config.to_dict()
    )
    for name in ("llama", "qwen2", "mistral"):
        assert sorted(swaps_in(models_of(name, "cpu")[2])) == ["RoPE", "activation", "norm"]
    # Cohere's rotation has Llama's text, but pairs other features.
    assert list(swaps_in(models_of("cohere", "cpu")[2])) == ["activation"]
    inputs = inputs_of("plain", "cpu")
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert swaps_in(twin) == swaps_in(ours) and torch.equal(twin(**inputs).logits, ours(**inputs).logits)


def test_what_it_cannot_serve_is_refused():
    from jitops.integrations.transformers import use_jitops

    with pytest.raises(TypeError, match="model must be, or hold, a PreTrainedModel"):
        use_jitops(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="BloomForCausalLM does not take its attention"):
        use_jitops(transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=8, n_layer=1)))


@pytest.mark.parametrize("stand_in", ["None", "types.SimpleNamespace(__version__='4.57.1')"])
def test_another_version_is_told_which_work(project, stand_in):
    code = (
        "import sys, types, jitops; assert 'transformers' not in sys.modules; "
        f"sys.modules['transformers'] = {stand_in}; import jitops.integrations.transformers"
    )
    assert "works with transformers 5.17 to 5.27" in project.run(code, succeeds=False).stderr
