"""Packed documents stay apart, or training stops."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from accelerate.big_modeling import _attach_context_parallel_hooks
from transformers import modeling_flash_attention_utils

import raydata_loaders as rl
from raydata_loaders.integrations.huggingface import Trainer, check_packing
from tests import documents as docs
from tests.integrations.models import assert_same_weights

pytestmark = pytest.mark.usefixtures("quick")

DOCUMENTS = docs.ended([3, 9, 4, 12, 5, 7, 2, 6, 11], eos=1)
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_PACKING = 'packing="none"'
# Models that do not tell documents apart by their positions.
LEAKING = {
    "bloom": {},
    "mamba": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
}


def model_of(kind="llama", backend=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **SIZES | LEAKING.get(kind, {}) | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=backend)


def load(**options):
    return rl.token_loader({"text": DOCUMENTS}, 16, 2, eos=1, engine="inline", **options)


def trainer(model, loader, folder, **options):
    plain = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    options = plain | {"use_cpu": True, "disable_tqdm": True, "gradient_accumulation_steps": len(loader)} | options
    return Trainer(model, transformers.TrainingArguments(folder, **options), None, loader, loader)


def step_on_each_alone(model):
    """The mean loss before it."""
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none")
        for ids in torch.tensor(docs.flat(DOCUMENTS), device=model.device).split(list(map(len, DOCUMENTS)))
    ]
    loss = torch.cat(losses).mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.3).step()
    return loss.item()


@pytest.fixture
def flash(monkeypatch):
    """Flash attention's two kernels, written with SDPA. `transformers` chooses between them, as it does on a GPU."""

    def dense(*qkv, **_):
        heads_first = [each.transpose(1, 2) for each in qkv]
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def varlen(*qkv, cu_seqlens_q, **_):
        spans = itertools.starmap(slice, itertools.pairwise(cu_seqlens_q.tolist()))
        return torch.cat([dense(*(each[None, span] for each in qkv))[0] for span in spans])

    kernels = (dense, varlen, None, None, None), (dict, dict)
    monkeypatch.setattr(modeling_flash_attention_utils, "lazy_import_flash_attention", lambda *_, **__: kernels)


def llama_with(backend):
    model = model_of(initializer_range=0.3)
    model.config._attn_implementation = backend
    return model


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("backend", ["eager", "sdpa", "flash_attention_2"])
def test_each_backend_has_the_loss_and_the_update_of_the_documents_alone(backend, flatten, flash, tmp_path):
    expected = llama_with("sdpa")
    loss = step_on_each_alone(expected)
    loader = load(flatten=flatten)
    packed = trainer(llama_with(backend), loader, tmp_path)
    output = packed.predict(loader)
    assert output.metrics["test_loss"] == pytest.approx(loss)
    assert flatten or output.predictions.shape == (loader.num_samples, 16, 50)
    assert packed.train().training_loss == pytest.approx(loss)
    assert_same_weights(packed.model, expected)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("kind", LEAKING)
def test_a_model_that_ignores_positions_is_refused_before_it_changes(kind, flatten, tmp_path):
    model, loader = model_of(kind), load(flatten=flatten)
    refused = trainer(model, loader, tmp_path)
    for attempt in (refused.train, refused.evaluate, lambda: check_packing(model, loader)):
        with pytest.raises(rl.LoaderError, match=NO_PACKING):
            attempt()
    assert_same_weights(model, model_of(kind))


@pytest.mark.parametrize("kind", LEAKING)
def test_it_trains_on_rows_that_are_not_packed(kind, tmp_path):
    expected = model_of(kind)
    loss = step_on_each_alone(expected)
    model, loader = model_of(kind), load(packing="none")
    check_packing(model, loader)
    assert trainer(model, loader, tmp_path).train().training_loss == pytest.approx(loss)
    assert_same_weights(model, expected)


def test_one_long_document_has_nothing_to_be_kept_apart_from(tmp_path):
    np.arange(2, 50, dtype=np.uint16).tofile(tmp_path / "a.bin")
    loader = rl.token_loader(tmp_path / "a.bin", 16, 2, dtype="uint16", engine="inline")
    assert trainer(model_of("bloom"), loader, tmp_path).train().global_step == 1


def test_check_packing_names_flatten_where_that_mends_it_and_leaves_the_model_as_it_was(flash):
    model = llama_with("flash_attention_2").train()
    model.lm_head.eval()
    generator = torch.get_rng_state()
    with pytest.raises(rl.LoaderError, match="flatten=True"):
        check_packing(model, load())
    check_packing(model, load(flatten=True))
    assert model.training and not model.lm_head.training and torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bfloat16_rounding_is_not_taken_for_a_leak_nor_a_leak_for_rounding(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    wide = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2}
    for kind, backend in itertools.product(["llama", "gpt2", "mixtral"], ["eager", "sdpa"]):
        check_packing(model_of(kind, backend, **wide).to(device, torch.bfloat16), load())
    with torch.autocast(device, torch.bfloat16):
        check_packing(model_of(**wide).to(device), load(flatten=True))
    for kind in LEAKING:
        with pytest.raises(rl.LoaderError, match=NO_PACKING):
            check_packing(model_of(kind, hidden_size=128).to(device, torch.bfloat16), load())


def test_a_masked_model_gets_packed_rows_only_if_it_keeps_them_apart_and_none_that_hide_nothing(tmp_path):
    mask = rl.transforms.MaskTokens(mask_id=49, vocab_size=49, share=0.5)
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    check_packing(bert, load().map_batches(mask))
    with pytest.raises(rl.LoaderError, match="MaskTokens"):
        trainer(bert, load(packing="none"), tmp_path).train()
    distilled = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**SIZES, hidden_dim=16))
    for loader in (load(), rl.mix({"a": load(packing="none"), "b": load()}, {"a": 9, "b": 1})):
        with pytest.raises(rl.LoaderError, match=NO_PACKING):
            trainer(distilled, loader.map_batches(mask), tmp_path).train()


@pytest.mark.parametrize("packing", ["best_fit", "none"])
def test_an_encoder_decoder_is_not_shown_its_answer(packing, tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    with pytest.raises(rl.LoaderError, match="target="):
        trainer(transformers.T5ForConditionalGeneration(config), load(packing=packing), tmp_path).train()


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch | {"attention_mask": batch["input_ids"] > 0},
        lambda batch: {key: batch[key] for key in ("input_ids", "labels")},
    ],
    ids=["a mask", "no positions"],
)
def test_a_map_that_hides_the_bounds_of_documents_is_refused(change, tmp_path):
    with pytest.raises(rl.LoaderError, match="has changed those keys"):
        trainer(model_of(), load().map_batches(change), tmp_path).train()


def test_rows_that_the_user_packed_are_checked_too(tmp_path):
    rows = {"input_ids": [[5, 6, 7, 8]] * 2, "labels": [[-100, 6, -100, 8]] * 2, "position_ids": [[0, 1, 0, 1]] * 2}
    with pytest.raises(rl.LoaderError, match=NO_PACKING):
        trainer(model_of("bloom"), rl.table_loader(rows, 2, engine="inline"), tmp_path).train()


def test_context_parallelism_is_refused_packed_rows(tmp_path):
    model = model_of()
    _attach_context_parallel_hooks(model)
    with pytest.raises(rl.LoaderError, match=NO_PACKING):
        check_packing(model, load())
    parallel = trainer(model_of(), load(), tmp_path)
    parallel.get_cp_size = lambda: 2
    with pytest.raises(rl.LoaderError, match="Context parallelism"):
        parallel.train()


@pytest.mark.parametrize("backend, flatten", [("sdpa", True), ("flash_attention_2", False)])
def test_one_process_with_two_gpus_is_refused_a_flat_batch(backend, flatten, flash, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(rl.LoaderError, match="torchrun"):
        trainer(llama_with(backend), load(flatten=flatten), tmp_path).train()
