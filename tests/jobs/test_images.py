"""The image classifier, on folders of reddish and bluish pictures."""

import numpy as np
import pytest
from PIL import Image

from jobs import train_images


def pictures(folder, colours, count):
    rng = np.random.default_rng(0)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.array(colour) + rng.integers(0, 50, (20, 24, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.jpg")
    return folder


@pytest.mark.cluster
def test_it_learns_from_a_dataset_and_a_validation_folder_may_lack_a_class(job, tmp_path, monkeypatch):
    results, fit = [], train_images.training.fit
    monkeypatch.setattr(train_images.training, "fit", lambda *given, **more: results.append(fit(*given, **more)))
    train = pictures(tmp_path / "train", {"blue": (0, 0, 200), "red": (200, 0, 0)}, 30)
    valid = pictures(tmp_path / "valid", {"red": (200, 0, 0)}, 7)
    assert job(train_images, train, "--valid", valid, "--size=16", "--batch-size=4", "--lr=0.01") is None
    metrics = results[0].metrics
    assert (metrics["rows"], metrics["valid_rows"], metrics["valid_accuracy"]) == (60, 7, 1)


def test_it_validates_on_center_crops_of_images_that_it_does_not_train_on(job, unlaunched, tmp_path):
    folder = pictures(tmp_path / "train", {"blue": (0, 0, 200), "red": (200, 0, 0)}, 30)
    assert job(train_images, folder, "--size=16", "--batch-size=64") is None
    train, valid = unlaunched[0]
    assert unlaunched.route == "dataset"
    assert sorted(train.batch(0)["id"].tolist() + valid.batch(0)["id"].tolist()) == list(range(60))
    assert (valid.batch(0)["image"] == valid.batch(0, epoch=1)["image"]).all()


def test_images_without_classes_are_refused(job, unlaunched, tmp_path):
    assert "The images have no labels" in job(train_images, pictures(tmp_path, {"red": (200, 0, 0)}, 3) / "red")
