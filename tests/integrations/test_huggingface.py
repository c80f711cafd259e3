import gc
import json
import os

import accelerate
import numpy as np
import PIL.Image
import pytest
import soundfile
import torch
import transformers

import raydata_loaders as rl
from raydata_loaders.integrations.huggingface import Trainer
from tests import inputs
from tests.integrations import models, ranks
from tests.integrations.models import CLASSES, SAMPLES, TOKENS, assert_same_weights, sentences, steps_of, trained

GOOD = [at for at in range(SAMPLES) if models.is_good(at)]

pytestmark = pytest.mark.usefixtures("quick")


def arguments(out, accumulation=1, **options):
    plain = {"optim": "sgd", "learning_rate": models.LEARNING_RATE, "max_grad_norm": 0, "num_train_epochs": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_steps": 1, "logging_steps": 1}
    return transformers.TrainingArguments(out, gradient_accumulation_steps=accumulation, **plain | quiet | options)


def trainer(task, folder, batch_size, accumulation=1, out="out", kind=Trainer, model=None, **options):
    loader = sentences(folder, batch_size).map_batches(task.finish)
    return kind(model or task.model(), arguments(folder / out, accumulation, **options), None, loader, loader)


class Seen(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.seen = getattr(self, "seen", []) + inputs.ids.tolist()
        return super().training_step(model, inputs, num_items_in_batch)


def good(steps):
    return [at for step in steps for at in step if models.is_good(at)]


@pytest.mark.parametrize("limit", [{}, {"max_steps": 6}], ids=["epochs", "steps"])
@pytest.mark.parametrize("task", [CLASSES, TOKENS], ids=["classes", "tokens"])
def test_every_checkpoint_resumes_at_another_batch_size_to_the_weights_of_a_plain_loop(task, limit, tmp_path):
    steps = steps_of(tmp_path, 12)[: limit.get("max_steps")]
    expected = trained(task, tmp_path, steps)
    (whole := trainer(task, tmp_path, 4, 3, use_cache=True, **limit)).train()
    assert_same_weights(whole.model, expected)
    first_loss = models.mean_loss(task, task.model(), tmp_path, steps[0]).item()
    assert whole.state.log_history[0]["loss"] == pytest.approx(first_loss)
    for step, batch_size in ((1, 1), (3, 12), (4, 6), (5, 2), (len(steps), 3)):
        resumed = trainer(task, tmp_path, batch_size, 12 // batch_size, "again", save_strategy="no", **limit)
        resumed.train(tmp_path / "out" / f"checkpoint-{step}")
        assert_same_weights(resumed.model, expected)
        assert resumed.state.global_step == len(steps)


@pytest.mark.parametrize("batch_size, accumulation", [(2, 4), (5, 3), (30, 1)])
def test_another_global_batch_sees_each_sample_once_and_ends_the_schedule(batch_size, accumulation, tmp_path):
    trainer(CLASSES, tmp_path, 3).train()
    rest, size = [at for step in steps_of(tmp_path, 3)[11:] for at in step], batch_size * accumulation
    resumed = trainer(CLASSES, tmp_path, batch_size, accumulation, "again", Seen)
    resumed.train(tmp_path / "out" / "checkpoint-11")
    assert resumed.seen == good([rest])
    assert resumed.state.global_step == resumed.state.max_steps == 11 + 1 + -(-SAMPLES // size)
    assert resumed.lr_scheduler.get_last_lr()[0] == 0 and resumed.state.epoch == 2
    longer = trainer(CLASSES, tmp_path, batch_size, accumulation, "again", max_steps=19, save_strategy="no")
    assert longer.train(tmp_path / "out" / "checkpoint-11").global_step == 19


def test_accumulation_starts_afresh_where_the_loader_stands(tmp_path):
    trainer(CLASSES, tmp_path, 3, max_steps=1).train()
    resumed = trainer(CLASSES, tmp_path, 3, 5, "again", num_train_epochs=1)
    resumed.train(tmp_path / "out" / "checkpoint-1")
    states = [json.loads(path.read_text()) for path in sorted((tmp_path / "again").glob("*/loader_state.json"))]
    assert [(state["epoch"], state["samples"]) for state in states] == [(0, 18), (0, 33), (1, 0)]


def test_a_checkpoint_in_the_middle_of_a_step_has_the_position_before_it(tmp_path):
    class Preempted(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 2:
                first._save_checkpoint(first.model, trial=None)

    (first := trainer(TOKENS, tmp_path, 6, 2, save_strategy="no")).add_callback(Preempted)
    first.train()
    (resumed := trainer(TOKENS, tmp_path, 6, 2)).train(resume_from_checkpoint=True)
    assert_same_weights(resumed.model, first.model)


class OwnLoss(Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)


def test_a_subclass_may_have_its_own_loss_and_its_own_prediction_step(tmp_path):
    class Own(OwnLoss):
        def prediction_step(self, model, inputs, *args, **kwargs):
            return self.compute_loss(model, inputs).detach(), None, None

    (own := trainer(CLASSES, tmp_path, 12, kind=Own, save_strategy="no")).train()
    assert_same_weights(own.model, trained(CLASSES, tmp_path, steps_of(tmp_path, 12)))
    assert own.evaluate()["eval_loss"] == pytest.approx(models.mean_loss(CLASSES, own.model, tmp_path, GOOD).item())


@pytest.mark.parametrize("key", ["label", "label_ids", "labels"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "int32"])
def test_narrow_labels_and_ids_are_widened(key, dtype, tmp_path):
    ids, labels = np.array([[1, 5], [1, 6]], np.int16), np.array([0, 1], dtype)
    loader = rl.table_loader({"input_ids": ids, key: labels}, 2, engine="inline")
    model = models.classifier()
    expected = model(torch.tensor(ids).long(), labels=torch.tensor([0, 1])).loss.item()
    assert Trainer(model, arguments(tmp_path)).evaluate(loader)["eval_loss"] == pytest.approx(expected)


def test_a_speech_model_with_layer_norm_does_not_hear_the_padding(tmp_path):
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "conv_dim": [8], "conv_stride": [10], "conv_kernel": [10]}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(feat_extract_norm="layer", **sizes))
    waves = {"input_values": [np.random.default_rng(0).normal(size=size).astype("float32") for size in (100, 300)]}
    judge = Trainer(model, arguments(tmp_path))
    alone, beside = (judge.predict(rl.table_loader(waves, size, engine="inline")).predictions for size in (1, 2))
    np.testing.assert_allclose(alone[0, :10], beside[0, :10], atol=1e-5)


def test_evaluation_on_other_ids_than_those_of_training_is_refused(tmp_path):
    def load(text, label, **options):
        return rl.sentence_loader({"text": text, "label": label}, columns="label", engine="inline", **options)

    train = load(["bad", "so so", "good"], ["a", "b", "c"])
    judge = Trainer(models.classifier(), arguments(tmp_path), train_dataset=train)
    for given, message in (({"vocab": train.vocab}, "'label' classes"), ({"labels": train.labels}, "tokens")):
        with pytest.raises(rl.LoaderError, match=f"number their {message} differently"):
            judge.evaluate(load(["good", "so"], ["c", "b"], **given))


class Echo(torch.nn.Linear):
    def forward(self, mel=None, image=None):
        return {"logits": image if mel is None else mel}


def test_evaluation_has_no_augmentation(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", rng.uniform(-0.5, 0.5, 16000), 16000)
        PIL.Image.fromarray(rng.integers(0, 255, (9, 9, 3), np.uint8)).save(tmp_path / f"{name}.png")

    def audio(**options):
        return rl.audio_loader(tmp_path / "*.wav", engine="inline", **options)

    def images(**options):
        return rl.image_loader(tmp_path / "*.png", 4, 2, class_level=0, engine="inline", **options)

    masks, judge = rl.transforms.SpecAugment(), Trainer(Echo(1, 1), arguments(tmp_path))
    noisy = audio(speed=0.9, augment=[lambda wave, generator: wave / 2, masks])
    for plain, augmented in [
        (audio(), noisy),
        (audio(), audio().map_batches(masks)),
        (audio(), rl.mix({"noisy": noisy}, {"noisy": 1})),
        (images(crop="center"), images()),
    ]:
        np.testing.assert_array_equal(judge.predict(augmented).predictions, judge.predict(plain).predictions)


class Pooled(torch.nn.Module):
    """It takes anything, and gives NaN for a row of no length."""

    def __init__(self):
        super().__init__()
        self.words, self.given = torch.nn.Embedding(50, 1), set()

    def forward(self, text, text_lengths, **others):
        self.given |= set(others)
        return {"loss": (self.words(text).sum((1, 2)) / text_lengths).square().mean()}


@pytest.mark.parametrize("remove, given", [(True, set()), (False, {"extra"})])
def test_a_model_gets_our_keys_only_by_name_and_a_bad_batch_does_no_harm(remove, given, tmp_path):
    def spoil(batch):
        fine = batch["id"] != 7
        text = {"text": batch["text"], "text_lengths": batch["text_lengths"] * fine}
        return text | {"valid": fine, "extra": fine, "dataset": fine, "extra_lengths": fine}

    options = {"remove_unused_columns": remove, "save_strategy": "no", "learning_rate": 1e-3}
    loader = sentences(tmp_path, 1, shuffle=False).map_batches(spoil)
    output = Trainer(model := Pooled(), arguments(tmp_path, 4, **options), train_dataset=loader).train()
    assert model.given == given and model.words.weight.isfinite().all() and np.isfinite(output.training_loss)


def test_grown_data_and_checkpoints_of_other_runs_are_refused_with_the_way_out(tmp_path):
    vocab = sentences(tmp_path).vocab

    def fresh(**options):
        loader = sentences(tmp_path, vocab=vocab).map_batches(models.padded)
        return Seen(models.classifier(), arguments(tmp_path / "out", **options), train_dataset=loader)

    fresh().train()
    checkpoint = tmp_path / "out" / "checkpoint-5"
    inputs.write(tmp_path / "corpus" / "more.tsv", "text\tlabel\ngood w1\tpos\n")
    with pytest.raises(rl.LoaderError, match="strict=False"):
        fresh().train(checkpoint)
    with pytest.warns(UserWarning, match="top of epoch 1"):
        (grown := fresh(save_strategy="no")).train(checkpoint, strict=False)
    assert sorted(grown.seen) == [*GOOD, SAMPLES]
    (checkpoint / "loader_state.json").unlink()
    with pytest.raises(rl.LoaderError, match="ignore_data_skip"):
        fresh().train(checkpoint)
    (other := fresh(ignore_data_skip=True)).train(checkpoint)
    assert other.seen == grown.seen


def test_a_mixture_resumes_exactly_at_another_batch_size(tmp_path):
    def mixed(batch_size, **options):
        one, other = sentences(tmp_path, batch_size).split([0.5, 0.5])
        loader = rl.mix({"one": one, "other": other}, {"one": 3, "other": 1}).map_batches(models.packed)
        return Trainer(
            models.language_model(), arguments(tmp_path / "out", 12 // batch_size, **options), None, loader, loader
        )

    (whole := mixed(12)).train()
    (resumed := mixed(4, save_strategy="no")).train(tmp_path / "out" / "checkpoint-5")
    assert_same_weights(resumed.model, whole.model)
    assert resumed.evaluate()["eval_loss"] == pytest.approx(whole.evaluate()["eval_loss"], 1e-5)


def test_what_a_loader_cannot_honour_is_said(tmp_path):
    with pytest.raises(rl.LoaderError, match="auto_find_batch_size"):
        trainer(CLASSES, tmp_path, 4, auto_find_batch_size=True).train()
    with pytest.raises(rl.LoaderError, match="takes none of the batch's keys"):
        trainer(CLASSES, tmp_path, 4).evaluate(sentences(tmp_path))
    (copying := trainer(CLASSES, tmp_path, 4)).training_step = lambda model, inputs, _: Trainer.training_step(
        copying, model, {**inputs}
    )
    with pytest.raises(rl.LoaderError, match="lost their weight"):
        copying.train()
    (collating := trainer(CLASSES, tmp_path, 4)).data_collator = lambda rows: rows
    with pytest.raises(rl.LoaderError, match="data_collator would not be used"):
        collating.evaluate()


def test_other_datasets_train_as_they_do_without_us(tmp_path):
    rows = [{"input_ids": [at, at + 1], "label": at % 2} for at in range(20)]
    both = [
        kind(models.classifier(), arguments(tmp_path, 2, save_strategy="no"), None, rows, rows)
        for kind in (Trainer, transformers.Trainer)
    ]
    losses = [(each.train().training_loss, each.evaluate()["eval_loss"]) for each in both]
    assert losses[0] == losses[1]


def test_it_combines_with_the_trainer_that_generates(tmp_path):
    class Generating(Trainer, transformers.Seq2SeqTrainer):
        pass

    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    options = {"predict_with_generate": True, "generation_max_length": 3, "save_strategy": "no", "max_steps": 2}
    loader = sentences(tmp_path).map_batches(lambda batch: models.padded(batch) | {"labels": batch["text"][:, :2]})
    model = transformers.T5ForConditionalGeneration(config)
    generating = Generating(
        model, transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, **options), None, loader
    )
    generating.train()
    output = generating.predict(loader)
    assert output.label_ids[:, :2].tolist() == [models.samples(tmp_path)[at][0][:2].tolist() for at in GOOD]
    assert output.predictions.shape[0] == len(GOOD) and np.isfinite(output.metrics["test_loss"])


def check_evaluation(folder):
    """Against one sample at a time, at whatever world size this process has."""
    model = models.classifier().eval()
    logits = torch.cat([model(models.samples(folder)[at][0][None]).logits for at in GOOD]).detach()
    labels = [int(models.samples(folder)[at][1]) for at in GOOD]
    judge = trainer(CLASSES, folder, 4, include_for_metrics=["loss", "inputs"])
    judge.compute_metrics = lambda found: {"rows": [len(each) for each in found], "ones": found.label_ids.sum()}
    bucketed = sentences(folder, 4, bucket_order="text", bucket_structure=[3], drop_last=True)
    metrics = judge.evaluate({"a": judge.eval_dataset, "b": bucketed.map_batches(models.padded)})
    for name in "ab":
        assert metrics[f"eval_{name}_loss"] == pytest.approx(models.mean_loss(CLASSES, model, folder, GOOD).item())
        assert metrics[f"eval_{name}_rows"] == [len(GOOD)] * 4 and metrics[f"eval_{name}_ones"] == sum(labels)
    predicted = judge.predict(bucketed.map_batches(models.padded))
    assert judge.predicted_ids.tolist() == GOOD and predicted.label_ids.tolist() == labels
    np.testing.assert_allclose(predicted.predictions, logits, atol=1e-5)

    calls = []
    judge = trainer(TOKENS, folder, 4, batch_eval_metrics=True)
    judge.compute_metrics = lambda found, compute_result: calls.append((len(found.label_ids), compute_result)) or {}
    expected = models.mean_loss(TOKENS, models.language_model(), folder, GOOD).item()
    assert judge.evaluate()["eval_loss"] == pytest.approx(expected)
    assert sum(rows for rows, _ in calls) == len(GOOD) and [last for _, last in calls[-2:]] == [False, True]


def test_evaluation_and_prediction_have_each_valid_row_once(tmp_path):
    check_evaluation(tmp_path)


def check_packed_documents(folder, flatten):
    """One step on all of them, after a prediction, against one document at a time."""
    documents = [torch.arange(size) * size % 49 + 1 for size in (3, 9, 4, 12, 5, 7, 2, 6, 11)]
    np.save(
        path := folder / f"{os.getpid()}.npy",
        np.concatenate([[*document, 0] for document in documents]).astype(np.uint16),
    )
    loader = rl.token_loader(path, 16, 2, eos=0, flatten=flatten, engine="inline")
    model = models.language_model()
    ended = [torch.nn.functional.pad(document, (0, 1)) for document in documents]
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in ended
    ]
    (loss := torch.cat(losses).mean()).backward()
    torch.optim.SGD(model.parameters(), models.LEARNING_RATE).step()
    options = {"max_steps": 1, "use_cache": True, "save_strategy": "no"}
    packed = Trainer(models.language_model(), arguments(folder / "out", len(loader), **options), None, loader)
    output = packed.predict(loader)
    assert output.metrics["test_loss"] == pytest.approx(loss.item()) and (packed.predicted_ids is None) == flatten
    assert (output.label_ids != -100).sum() == sum(map(len, documents))
    packed.train()
    assert_same_weights(packed.model, model)


@pytest.mark.parametrize("flatten", [False, True])
def test_packed_documents_train_and_are_judged_as_if_each_were_alone(flatten, tmp_path):
    check_packed_documents(tmp_path, flatten)


def on_two(folder):
    check_packed_documents(folder, flatten=True)
    for name, task in {"classes": CLASSES, "tokens": TOKENS}.items():
        (whole := trainer(task, folder, 3, 2, name, eval_strategy="steps", eval_steps=3)).train()
        assert_same_weights(whole.model, trained(task, folder, steps_of(folder, 12)))
    (averaged := trainer(CLASSES, folder, 6, kind=OwnLoss, save_strategy="no")).train()
    assert_same_weights(averaged.model, trained(CLASSES, folder, steps_of(folder, 12)))
    (counting := trainer(TOKENS, folder, 1, 6, save_strategy="no", include_num_input_tokens_seen="all")).train()
    assert counting.state.num_input_tokens_seen == 2 * sum(len(models.samples(folder)[at][0]) for at in GOOD)


def on_three(folder):
    for name, task in {"classes": CLASSES, "tokens": TOKENS}.items():
        for step, batch_size in ((2, 4), (3, 2), (7, 4)):  # After 3 and 7, a rank's first batch is a filler.
            resumed = trainer(task, folder, batch_size, 4 // batch_size, save_strategy="no")
            resumed.train(folder / name / f"checkpoint-{step}")
            assert_same_weights(resumed.model, trained(task, folder, steps_of(folder, 12)))
    check_evaluation(folder)


def on_two_replicas_of_two(folder):
    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # It allows tensor parallelism on GPUs only.
    config = transformers.distributed.DistributedConfig(tp_size=2, fsdp_size=2)
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model", distributed_config=config)
    (parallel := trainer(TOKENS, folder, 3, 2, model=model, save_strategy="no")).train()
    assert_same_weights(parallel.model, expected := trained(TOKENS, folder, steps_of(folder, 12)))
    output = parallel.predict(parallel.eval_dataset)
    assert parallel.predicted_ids.tolist() == GOOD and len(output.predictions) == len(GOOD)
    assert output.metrics["test_loss"] == pytest.approx(models.mean_loss(TOKENS, expected, folder, GOOD).item(), 1e-5)


def launches(folder):
    models.samples(folder), models.classifier()
    models.language_model().save_pretrained(folder / "model")
    gc.freeze()
    ranks.launch(2, on_two, folder)
    ranks.launch(3, on_three, folder)
    ranks.launch(4, on_two_replicas_of_two, folder)


@pytest.mark.cluster
def test_two_ranks_resumed_on_three_and_tensor_parallel_ranks_end_at_the_weights_of_a_plain_loop(tmp_path):
    ranks.run_apart(launches, tmp_path)
