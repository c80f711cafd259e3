"""Tiny Hugging Face models with their loaders, and the same training as a plain loop over single samples."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers

import raydata_loaders as rl
from tests import inputs
from tests.streams import by_id

SAMPLES, LEARNING_RATE = 41, 0.3
_SIZES = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def is_good(ids):
    return ids % 9 != 4


def padded(batch):
    mask = np.arange(batch["text"].shape[1]) < batch["text_lengths"][:, None]
    return batch | {"input_ids": batch["text"], "attention_mask": mask, "valid": is_good(batch["id"])}


def packed(batch):
    """Each row is two documents: its first token, and the rest."""
    at = np.arange(batch["text"].shape[1])
    labelled = (at > 1) & (at < batch["text_lengths"][:, None])
    return {
        "input_ids": batch["text"],
        "labels": np.where(labelled, batch["text"], -100),
        "position_ids": np.tile(np.maximum(at - 1, 0), (len(labelled), 1)),
        "valid": is_good(batch["id"]),
    }


class Classifier(transformers.BertForSequenceClassification):
    """It divides by the Trainer's count, as BERT itself does not, so its steps do not depend on the batch size."""

    def forward(self, input_ids, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels)
        if num_items_in_batch is not None:
            output["loss"] = output.loss * len(labels) / num_items_in_batch
        return output


def classifier():
    torch.manual_seed(0)
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return Classifier(transformers.BertConfig(**_SIZES, **dropout, initializer_range=0.3))


def language_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, initializer_range=0.3))


def class_loss(model, words, label):
    return torch.nn.functional.cross_entropy(model(words[None]).logits, label[None], reduction="none")


def token_losses(model, words, label):
    return torch.nn.functional.cross_entropy(model(words[None, 1:]).logits[0, :-1], words[2:], reduction="none")


class Task(NamedTuple):
    model: Callable
    finish: Callable
    losses: Callable  # of one sample alone


CLASSES, TOKENS = Task(classifier, padded, class_loss), Task(language_model, packed, token_losses)


def sentences(folder, batch_size=12, **options):
    if not (folder / "corpus").exists():
        inputs.corpus(folder / "corpus", SAMPLES, 1)
    return rl.sentence_loader(folder / "corpus", batch_size=batch_size, columns="label", engine="inline", **options)


@functools.cache
def samples(folder):
    return [(row["text"][: row["text_lengths"]], row["label"]) for row in by_id(sentences(folder))]


def mean_loss(task, model, folder, ids):
    return torch.cat([task.losses(model, *samples(folder)[at]) for at in ids if is_good(at)]).mean()


def order(folder, epoch):
    return sentences(folder, SAMPLES).batch(0, epoch)["id"].tolist()


def steps_of(folder, global_batch, epochs=2):
    return [
        order(folder, epoch)[at:][:global_batch] for epoch in range(epochs) for at in range(0, SAMPLES, global_batch)
    ]


def trained(task, folder, steps):
    """SGD with a rate that falls linearly, on the samples of each step."""
    optimizer = torch.optim.SGD((model := task.model()).parameters(), 0)
    for at, ids in enumerate(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - at / len(steps))
        optimizer.zero_grad()
        mean_loss(task, model, folder, ids).backward()
        optimizer.step()
    return model


def assert_same_weights(model, other):
    weights = {name: getattr(value, "full_tensor", value.clone)() for name, value in model.state_dict().items()}
    torch.testing.assert_close(weights, other.state_dict(), atol=2e-5, rtol=0)
