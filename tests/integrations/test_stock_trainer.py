"""Our Trainer on a loader, against the stock one on the same rows as a list, with the usual collators."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import raydata_loaders as rl
from raydata_loaders.integrations.huggingface import Trainer
from tests.integrations import ranks
from tests.integrations.models import assert_same_weights

pytestmark = pytest.mark.usefixtures("quick")

ROWS, BATCH_SIZE, PAD = 12, 2, 3
SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "pad_token_id": PAD}
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(20)}, "0")),
    pad_token=str(PAD),
)


def words(rng, count=None):
    return rng.integers(4, 20, count or rng.integers(3, 9)).tolist()


def causal_row(rng):
    ids = words(rng)
    return {"input_ids": ids, "labels": ids}


def masked_row(rng):
    ids, hidden = words(rng), rng.integers(1, 4)
    return {"input_ids": [1] * hidden + ids[hidden:], "labels": ids[:hidden] + [-100] * len(ids[hidden:])}


def class_row(rng):
    return {"input_ids": words(rng), "label": int(rng.integers(2))}


def tagged_row(rng):
    ids = words(rng)
    return {"input_ids": ids, "labels": [-100, *(at % 2 for at in ids[1:])]}


def pair_row(rng):
    return {"input_ids": words(rng), "labels": words(rng)}


def speech_row(rng):
    return {"input_values": rng.normal(size=200).astype("float32").tolist(), "labels": words(rng)}


def pad_speech(rows):
    labels = [torch.tensor(row["labels"]) for row in rows]
    return {
        "input_values": torch.tensor([row["input_values"] for row in rows]),
        "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def bert(kind):
    return lambda: kind(transformers.BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))


def llama(kind):
    return lambda: kind(transformers.LlamaConfig(**SIZES))


def t5():
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, pad_token_id=PAD, decoder_start_token_id=PAD)
    return transformers.T5ForConditionalGeneration(config)


def wav2vec2(reduction):
    still = (
        "mask_time_prob",
        "layerdrop",
        "hidden_dropout",
        "attention_dropout",
        "activation_dropout",
        "final_dropout",
    )
    convolution = {"conv_dim": [8], "conv_stride": [10], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}
    settings = SIZES | dict.fromkeys(still, 0.0) | convolution | {"ctc_loss_reduction": reduction}
    return lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**settings))


def averaging(make):
    """The model, set so that the Trainer takes the mean of a step's losses."""

    def made():
        model = make()
        model.accepts_loss_kwargs = False
        return model

    return made


def seq2seq(model):
    return transformers.DataCollatorForSeq2Seq(TOKENIZER, model)


def padding(model):
    return transformers.DataCollatorWithPadding(TOKENIZER)


class Case(NamedTuple):
    model: Callable
    row: Callable
    collator: Callable  # of the model
    smoothing: float = 0.0


CASES = {
    "causal": Case(llama(transformers.LlamaForCausalLM), causal_row, seq2seq),
    "causal, smoothed": Case(llama(transformers.LlamaForCausalLM), causal_row, seq2seq, 0.1),
    "masked": Case(bert(transformers.BertForMaskedLM), masked_row, seq2seq),
    "classes": Case(bert(transformers.BertForSequenceClassification), class_row, padding),
    "classes, averaged": Case(averaging(bert(transformers.BertForSequenceClassification)), class_row, padding),
    "classes of a decoder": Case(llama(transformers.LlamaForSequenceClassification), class_row, padding),
    "tokens": Case(bert(transformers.BertForTokenClassification), tagged_row, seq2seq),
    "encoder-decoder": Case(t5, pair_row, seq2seq),
    "encoder-decoder, smoothed": Case(t5, pair_row, seq2seq, 0.1),
    "CTC, summed": Case(wav2vec2("sum"), speech_row, lambda model: pad_speech),
    "CTC, mean": Case(wav2vec2("mean"), speech_row, lambda model: pad_speech),
}


def outcome(kind, case, accumulation, folder):
    """The trained model, each step's loss and gradient norm, and a prediction."""
    rng = np.random.default_rng(0)
    rows = [case.row(rng) for _ in range(ROWS)]
    torch.manual_seed(0)
    model = case.model()
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=accumulation,
        label_smoothing_factor=case.smoothing,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.01,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    if kind is Trainer:
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        data, collator = rl.table_loader(columns, BATCH_SIZE, shuffle=False, engine="inline"), None
    else:
        data, collator = rows, case.collator(model)
    trainer = kind(model, arguments, collator, data)
    trainer.train()
    steps = [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history if "loss" in each]
    # Without this, the stock Trainer multiplies most models' loss by the number of ranks.
    arguments.average_tokens_across_devices = kind is Trainer
    return model, steps, trainer.predict(data, ignore_keys=["encoder_last_hidden_state", "past_key_values", "cache"])


def check(name, accumulation, folder):
    model, steps, found = outcome(Trainer, CASES[name], accumulation, folder)
    stock_model, stock_steps, expected = outcome(transformers.Trainer, CASES[name], accumulation, folder)
    np.testing.assert_allclose(steps, stock_steps, rtol=1e-5, err_msg=name)
    assert_same_weights(model, stock_model)
    np.testing.assert_allclose(found.metrics["test_loss"], expected.metrics["test_loss"], rtol=1e-5, err_msg=name)
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-5, err_msg=name)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids, err_msg=name)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("name", CASES)
def test_losses_updates_and_predictions_are_the_stock_trainers(name, accumulation, tmp_path):
    check(name, accumulation, tmp_path)


def on_two(folder):
    for name in CASES:
        for accumulation in (1, 2):
            check(name, accumulation, folder)


def launches(folder):
    for case in CASES.values():  # So that the ranks need not import them.
        case.model()
    gc.freeze()
    ranks.launch(2, on_two, folder)


@pytest.mark.cluster
def test_they_are_on_two_ranks_too(tmp_path):
    ranks.run_apart(launches, tmp_path)
