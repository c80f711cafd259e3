"""Images from class folders, tars and tables, against plain Pillow."""

import io
import json
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

import raydata_loaders as rl
from raydata_loaders.index.reader import Request
from raydata_loaders.kinds.images.crops import random_crops
from raydata_loaders.kinds.images.resize import quickly_resized
from tests import inputs
from tests.streams import assert_same, assert_stream, by_id, ids, run_ranks

CLASSES = ["cat", "dog", "fox"]
STORED = Path(__file__).parents[1] / "stored" / "v2" / "images"


def load(paths, size=16, batch_size=2, **keywords):
    return rl.image_loader(paths, size, batch_size, engine="inline", **keywords)


def encoded(image, format, **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def pixels(row):
    return row["image"].permute(1, 2, 0).numpy().astype(int)


def fitted(image, size=16):
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)).astype(int)


def pack(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def as_tars(files, folder):
    for at, file in enumerate(files):
        members = {file.suffix: file.read_bytes(), ".cls": str(CLASSES.index(file.parent.name)).encode()}
        members[".json"] = json.dumps({"weight": at / 2 if at % 2 else at}).encode()
        pack(folder / f"{at}.tar", [(file.stem + ending, data) for ending, data in members.items()])
    return folder


def as_one_tar(files, folder):
    pairs = ([(file.name, file.read_bytes()), (f"{file.stem}.cls", file.parent.name.encode())] for file in files)
    return pack(folder / "all.tar", [member for pair in pairs for member in pair])


def as_parquet(files, folder):
    """As Hugging Face writes it."""
    folder.mkdir()
    for at, file in enumerate(files):
        row = {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": CLASSES.index(file.parent.name)}
        pq.write_table(pa.Table.from_pylist([row]), folder / f"{at}.parquet")
    return folder


def as_plain_cells(files, folder):
    folder.mkdir()
    rows = [{"jpg": file.read_bytes(), "label": file.parent.name} for file in files]
    pq.write_table(pa.Table.from_pylist(rows), folder / "all.parquet")
    return folder


def as_csv(files, folder):
    rows = "".join(f"photos/{file.parent.name}/{file.name},{file.parent.name}\n" for file in files)
    return inputs.write(folder / "metadata.csv", f"file_name,Label\n{rows}")


FORMS = [as_tars, as_one_tar, as_parquet, as_plain_cells, as_csv]


@pytest.fixture
def files(tmp_path):
    return sorted(inputs.photos(tmp_path / "photos").rglob("*.*"))


@pytest.mark.parametrize("crop", ["random", "center"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_batches_of_the_folders_at_any_world_size_and_after_a_resume(form, crop, files, tmp_path):
    stream = list(load(tmp_path / "photos", crop=crop, seed=3))
    loader = load(form(files, tmp_path / "other"), crop=crop, seed=3)
    steps, states = run_ranks(loader, 2)
    assert_stream(steps, stream)
    assert_stream(run_ranks(loader, 3, states[0])[0], stream[2:])
    rl.prepare(loader, tmp_path / "store", shuffle=True, shard_bytes=5000)
    store = load(tmp_path / "store", crop=crop, seed=3)
    store.load_state_dict(states[0])
    assert_same(store, stream[2:])
    assert {**store.locate(7), "file": ""} == {**loader.locate(7), "file": ""}


@pytest.mark.parametrize("form", FORMS)
def test_inspect_recognises_every_form(form, files, tmp_path, capsys):
    from raydata_loaders.cli.main import main

    main(["inspect", str(form(files, tmp_path / "other")), "--json", "--batch", "0"])
    found = json.loads(capsys.readouterr().out)
    assert (found["recipe"], found["samples"], found["keys"]["image"]["shape"]) == ("images", 11, [11, 3, 224, 224])


def test_center_crops_are_those_of_plain_pillow_and_classes_are_sorted_folders(files, tmp_path):
    loader = load(tmp_path / "photos", crop="center")
    assert loader.labels == {"label": CLASSES}
    assert list(loader.batch(0)) == ["image", "label", "id", "valid"]
    assert (loader.batch(0)["image"].dtype, loader.batch(0)["label"].dtype) == (torch.uint8, torch.int64)
    for at, (row, file) in enumerate(zip(by_id(loader), files, strict=True)):
        assert np.abs(pixels(row) - fitted(Image.open(file))).max() <= 1
        assert (CLASSES[row["label"]], loader.locate(at)) == (file.parent.name, {"file": str(file)})


def crops_of(count, epoch=0):
    return random_crops(Request(np.arange(count), np.full(count, epoch), np.array([count]), 0, None))


def test_random_crops_cover_the_usual_areas_and_shapes_and_always_fit():
    crops = crops_of(2000)
    left, top, right, bottom = np.array([crop.box(600, 600) for crop in crops]).T
    areas, aspects = (right - left) * (bottom - top) / 600**2, (right - left) / (bottom - top)
    assert 0.079 < areas.min() < 0.09 and 0.95 < areas.max() <= 1
    assert 0.74 < aspects.min() < 0.76 and 1.31 < aspects.max() < 1.34 and abs(np.log(aspects).mean()) < 0.02
    assert abs((left + right).mean() - 600) < 15 and abs((top + bottom).mean() - 600) < 15
    assert 900 < sum(crop.flipped for crop in crops) < 1100
    for width, height in ((1, 1), (1, 500), (500, 2), (3, 2)):
        for left, top, right, bottom in (crop.box(width, height) for crop in crops[:200]):
            assert 0 <= left < right <= width and 0 <= top < bottom <= height


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("JPEG", {"restart_marker_rows": 1}), ("PNG", {}), ("TIFF", {})],
)
def test_crops_are_of_the_upright_image(format, options, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = inputs.write(tmp_path / "a.jpg", encoded(inputs.picture(403, 301), format, exif=exif, **options))
    upright = ImageOps.exif_transpose(Image.open(path))
    assert np.abs(pixels(by_id(load(path, crop="center"))[0]) - fitted(upright)).max() <= 1
    for size, epoch in ((16, 0), (64, 1), (200, 2)):  # at an eighth, a half or a quarter, and the full scale
        (crop,) = crops_of(1, epoch)
        expected = upright.resize((size, size), Image.Resampling.BILINEAR, crop.box(*upright.size))
        expected = np.asarray(ImageOps.mirror(expected) if crop.flipped else expected)
        found = pixels(by_id([load(path, size).batch(0, epoch)])[0])
        assert np.abs(found - expected).mean() <= (3 if format == "JPEG" else 0)


def palette():
    image = Image.new("P", (9, 7), 1)
    image.putpalette([0, 0, 0, 10, 120, 230])
    return image


def sixteen_bits():
    return Image.fromarray(np.full((7, 9), 100 * 257, np.uint16))


def grey_tiff(bits, data, white_is_zero=False, signed=False):
    """Of 4 by 2 pixels. Pillow writes none of these."""
    tags = {256: 4, 257: 2, 258: bits, 259: 1, 262: 1 - white_is_zero, 273: 8, 278: 2, 279: len(data), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


SHOWN = {
    "12-bit tiff": (lambda: grey_tiff(12, b"\x64\x06\x40" * 4), (100, 100, 100)),
    "16-bit negative": (lambda: grey_tiff(16, b"\x64" * 16, white_is_zero=True), (155, 155, 155)),
    "8-bit negative": (lambda: grey_tiff(8, b"\x64" * 8, white_is_zero=True), (155, 155, 155)),
    "clear 16-bit png": (lambda: encoded(sixteen_bits(), "PNG", transparency=100 * 257), (255, 255, 255)),
    "grey": (lambda: encoded(Image.new("L", (9, 7), 90), "JPEG"), (90, 90, 90)),
    "cmyk": (lambda: encoded(Image.new("CMYK", (9, 7), (255, 0, 55, 0)), "JPEG"), (0, 255, 200)),
    "one bit": (lambda: encoded(Image.new("1", (9, 7), 1), "BMP"), (255, 255, 255)),
    "palette": (lambda: encoded(palette(), "GIF"), (10, 120, 230)),
    "clear palette": (lambda: encoded(palette(), "PNG", transparency=1), (255, 255, 255)),
    "16-bit png": (lambda: encoded(sixteen_bits(), "PNG"), (100, 100, 100)),
    "16-bit tiff": (lambda: encoded(sixteen_bits(), "TIFF"), (100, 100, 100)),
    "16-bit pgm": (lambda: encoded(sixteen_bits(), "PPM"), (100, 100, 100)),
    "alpha": (lambda: encoded(Image.new("RGBA", (9, 7), (255, 0, 0, 51)), "WEBP", lossless=True), (255, 204, 204)),
    "grey alpha": (lambda: encoded(Image.new("LA", (9, 7), (0, 204)), "PNG"), (51, 51, 51)),
    "damaged exif": (lambda: encoded(Image.new("L", (9, 7), 90), "JPEG", exif=b"Exif\0\0junkjunk"), (90, 90, 90)),
}


@pytest.mark.parametrize("crop", ["random", "center"])
@pytest.mark.parametrize("name", SHOWN)
def test_every_mode_gives_the_colour_that_a_viewer_shows(name, crop, tmp_path):
    make, colour = SHOWN[name]
    (row,) = by_id(load(inputs.write(tmp_path / "a.png", make()), crop=crop))
    assert np.abs(pixels(row) - colour).max() <= 1 and "label" not in row


def png_that_claims(width, height):
    data = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "cut jpeg": (lambda: encoded(inputs.picture(300, 300), "JPEG")[:-200], "truncated"),
    "cut progressive": (lambda: encoded(inputs.picture(300, 300), "JPEG", progressive=True)[:-200], "truncated"),
    "cut png": (lambda: encoded(inputs.picture(300, 300), "PNG")[:-2000], "truncated"),
    "web page": (lambda: b"<html>Not found</html>", "not an image"),
    "postscript": (lambda: encoded(inputs.picture(9, 7), "EPS"), "not an image"),
    "large": (lambda: png_that_claims(12_000, 12_000), "over the limit of 134,217,728.*image_pixels"),
    "huge": (lambda: png_that_claims(60_000, 60_000), "over the limit of 134,217,728.*image_pixels"),
    "signed bytes": (lambda: grey_tiff(8, b"\xff" * 8, signed=True), "no agreed black and white"),
    "floats": (lambda: encoded(Image.new("F", (9, 7), 0.5), "TIFF"), "no agreed black and white"),
}


@pytest.mark.parametrize("crop", ["random", "center"])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_named_and_skipped_only_on_request(name, crop, files, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many training scripts do
    make, reason = BAD[name]
    files[4].write_bytes(make())
    for epoch in range(3):
        with pytest.raises(rl.LoaderError, match=f"{files[4].name}: .*{reason}"):
            load(tmp_path / "photos", batch_size=11, crop=crop).batch(0, epoch)
    batch = load(tmp_path / "photos", batch_size=11, crop=crop, on_error="skip", shuffle=False).batch(0)
    assert ids([batch]) == [0, 1, 2, 3, *range(5, 11)] and not batch["image"][4].any()
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("form", "place"),
    [
        (as_one_tar, "all.tar, row 4, image 01.jpg"),
        (as_parquet, "4.parquet, row 0"),
        (as_csv, "line 6, image .*01.jpg"),
    ],
)
def test_a_bad_image_is_named_with_its_place(form, place, files, tmp_path):
    files[4].write_bytes(b"junk")
    with pytest.raises(rl.LoaderError, match=f"{place}: it is damaged"):
        list(load(form(files, tmp_path / "other")))


def test_the_limit_on_pixels_can_be_moved(files, tmp_path):
    with pytest.raises(rl.LoaderError, match="over the limit of 2,500"):
        list(load(tmp_path / "photos", limits={"image_pixels": 2500}))


def test_a_large_file_is_decoded_as_it_is_read(files, tmp_path, monkeypatch):
    expected = list(load(tmp_path / "photos", crop="center"))
    monkeypatch.setattr("raydata_loaders.kinds.images.decoder._IN_MEMORY_BYTES", 0)
    assert_same(load(tmp_path / "photos", crop="center"), expected)
    assert len(ids(load(tmp_path / "photos"))) == 11


def test_missing_and_null_images_are_bad_data_in_a_store_too(files, tmp_path):
    rows = [{"path": str(files[0])}, {"path": None}, {"path": str(tmp_path / "gone.jpg")}, {"path": str(files[1])}]
    path = inputs.write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(rl.LoaderError, match="line 3, image .*gone.jpg: the image is missing"):
        load(path, batch_size=1, shuffle=False).batch(2)
    loader = load(path, on_error="skip", shuffle=False)
    rl.prepare(loader, tmp_path / "store")
    assert ids(loader) == ids(load(tmp_path / "store", on_error="skip", shuffle=False)) == [0, 3]


def test_a_changed_image_of_a_table_refuses_the_state_and_is_prepared_again(files, tmp_path):
    path = as_csv(files, tmp_path / "other")
    state = load(path).state_dict()
    rl.prepare(load(path), tmp_path / "store")
    inputs.picture(20, 20).save(files[0])
    with pytest.raises(rl.LoaderError, match="named images"):
        load(path).load_state_dict(state)
    rl.prepare(load(path), tmp_path / "store")
    assert_same(load(tmp_path / "store"), load(path))


def test_columns_are_as_in_a_table(files, tmp_path):
    weights = [row["weight"].item() for row in by_id(load(as_tars(files, tmp_path / "tars"), columns="weight"))]
    assert weights == [at / 2 if at % 2 else at for at in range(11)]
    rows = [{"file": f"{file.parent.name}/{file.name}", "boxes": [[1, 2, 3, 4]] * at} for at, file in enumerate(files)]
    path = inputs.write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(rl.LoaderError, match="'file', 'boxes'. Name it with image="):
        load(path)
    batch = load(path, image="file", root=tmp_path / "photos", columns="boxes", shuffle=False).batch(1)
    assert batch["boxes"].shape == (2, 3, 4) and batch["boxes_lengths"].tolist() == [2, 3]
    assert torch.equal(batch["image"], load(tmp_path / "photos", shuffle=False).batch(1)["image"])


def test_the_store_of_a_table_with_images_opens(files, tmp_path):
    table = rl.table_loader(as_plain_cells(files, tmp_path / "table"), 2, columns=["jpg", "label"], engine="inline")
    rl.prepare(table, tmp_path / "store")
    assert_same(load(tmp_path / "store"), load(tmp_path / "photos"))


def test_the_folders_that_differ_are_the_classes_and_several_levels_need_a_keyword(tmp_path):
    def classes(*names, **keywords):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for name in names:
            inputs.write(folder / name / "a.png", encoded(inputs.picture(4, 4), "PNG"))
        loader = load(folder, **keywords)
        return [loader.labels["label"][row["label"]] for row in by_id(loader) if "label" in row]

    assert classes("train/a/images", "train/b/images") == classes("a", "b/more") == ["a", "b"]
    assert classes("b", labels={"label": ["a", "b"]}) == ["b"]
    assert classes("a/x", "b/y", class_level=2) == ["x", "y"]
    assert classes("a/x", "b/y", "", class_level=0) == []
    with pytest.raises(rl.LoaderError, match="class_level=1 for a, b, or class_level=2 for x, y"):
        classes("a/x", "b/y")
    with pytest.raises(rl.LoaderError, match="a.png: it lies in no class's folder"):
        classes("a", "b", "")
    with pytest.raises(rl.LoaderError, match="held-out part"):
        classes("train/a", "val/a")


def test_a_table_among_the_images_is_not_passed_over(files, tmp_path):
    inputs.write(tmp_path / "photos" / "classes.csv", "name,legs\ncat,4\n")
    assert load(tmp_path / "photos").num_samples == 11
    inputs.write(tmp_path / "photos" / "metadata.csv", "file_name,label\ncat/00.png,lion\n")
    with pytest.raises(rl.LoaderError, match=r"both images and a list of them, metadata.csv.*\*\.jpg"):
        load(tmp_path / "photos")
    assert load(tmp_path / "photos" / "metadata.csv").labels == {"label": ["lion"]}


def test_a_stored_state_resumes_its_files_and_their_store_at_the_same_batch():
    case = json.loads((STORED / "case.json").read_text())
    for name in ("photos", "store"):
        loader = load(STORED / name, **case["options"])
        loader.load_state_dict(case["state"])
        batch = next(iter(loader))
        assert list(batch) == list(case["batch"])
        for key, values in case["batch"].items():
            # Another build of the JPEG library may round in another way.
            assert np.abs(batch[key].numpy().astype(int) - values).max() <= (2 if key == "image" else 0), key


def test_a_tar_with_two_images_for_a_key_is_refused(tmp_path):
    image = encoded(inputs.picture(4, 4), "PNG")
    with pytest.raises(rl.LoaderError, match="0.png and 0.mask.png are two images of one sample"):
        load(pack(tmp_path / "a.tar", [("0.png", image), ("0.mask.png", image), ("0.cls", b"1")]))


def test_the_quick_resize_is_that_of_pillow_within_rounding_for_any_box():
    rng = np.random.default_rng(0)
    for _ in range(300):
        width, height = rng.integers(1, 120, 2).tolist()
        image = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        # In eighths of a pixel, as from a JPEG that is decoded at a reduced scale.
        left, right = (np.sort(rng.choice(8 * width + 1, 2, replace=False)) / 8).tolist()
        top, bottom = (np.sort(rng.choice(8 * height + 1, 2, replace=False)) / 8).tolist()
        size = int(rng.integers(1, 60))
        expected = image.resize((size, size), Image.Resampling.BILINEAR, (left, top, right, bottom))
        found = quickly_resized(image, (left, top, right, bottom), size)
        assert np.abs(np.asarray(found).astype(int) - np.asarray(expected)).max() <= 1


def test_inspect_takes_a_table_of_images_with_a_root_for_images(files, tmp_path, capsys):
    from raydata_loaders.cli.main import main

    path = as_csv(files, tmp_path / "far" / "from" / "the" / "photos")
    main(["inspect", str(path), "--json", "--set", f"root={tmp_path}"])
    found = json.loads(capsys.readouterr().out)
    assert (found["recipe"], found["samples"]) == ("images", 11)


def greys(loader):
    return [row["image"][0, 0, 0].item() for row in by_id(loader)]


def grey_tar(folder, names):
    """Each image is as bright as its place in the file, and each `.cls` holds its place."""
    members = [
        (name, b"%d" % at if name.endswith(".cls") else encoded(Image.new("L", (4, 4), at), "PNG"))
        for at, name in enumerate(names.split())
    ]
    return pack(folder / "a.tar", members)


@pytest.mark.parametrize(
    ("names", "photos"),
    [
        ("0.jpg 1.jpg 0.mask.png 0.cls 1.cls", [0, 1]),
        ("0.jpg 0.png 1.jpg 1.png", [0, 2]),
        ("0.seg.png 0.jpg 1.seg.png 1.jpg", [1, 3]),
    ],
)
def test_the_masks_of_a_tar_are_never_samples(names, photos, tmp_path):
    path = grey_tar(tmp_path, names)
    with pytest.raises(rl.LoaderError, match="two images of one sample. Pick one by its ending"):
        load(path)
    assert greys(load(path, image="jpg")) == photos
    with pytest.raises(rl.LoaderError, match="it has no .webp members"):
        load(path, image="webp")


@pytest.mark.parametrize(
    ("names", "photos"),
    [("cat.0.jpg cat.1.jpg", [0, 1]), ("a/0.jpg b/0.png", [0, 1]), ("0.jpg 0.cls 1.jpg 1.cls 0.png 0.cls", [0, 2, 4])],
)
def test_images_of_a_tar_with_similar_names_are_separate_samples(names, photos, tmp_path):
    assert greys(load(grey_tar(tmp_path, names))) == photos


def test_a_tar_finds_its_label_and_columns_by_the_names_that_a_table_does(files, tmp_path):
    notes = {"Label": 3, "Weight": 2, "meta": {"year": 1999}}
    members = [("0.png", files[0].read_bytes()), ("0.json", json.dumps(notes).encode()), ("0.Score", b"5")]
    table = inputs.write(tmp_path / "a.jsonl", json.dumps({"path": str(files[0]), "Score": 5, **notes}))
    expected = {"label": 3, "weight": 2, "meta.year": 1999, "Score": 5}
    for path in (table, pack(tmp_path / "a.tar", members)):
        (row,) = by_id(load(path, columns=["weight", "meta.year", "Score"]))
        assert {key: row[key].item() for key in expected} == expected


@pytest.mark.parametrize("form", [as_one_tar, as_csv])
def test_class_level_is_refused_where_folders_name_no_classes(form, files, tmp_path):
    with pytest.raises(rl.LoaderError, match="Drop class_level="):
        load(form(files, tmp_path / "other"), class_level=1)


def test_spaces_around_a_path_are_no_part_of_it(files, tmp_path):
    rows = "".join(f"{file.parent.name}, {file}\n" for file in files)
    assert_same(load(inputs.write(tmp_path / "a.csv", f"label, path\n{rows}")), load(tmp_path / "photos"))
