import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from emberfl_agent.tasks import class_folders, files
from emberfl_agent.tasks.file_samples import FeatureCache
from emberfl_agent.tasks.images import Images
from emberfl_agent.tasks.tally import Tally
from emberfl_agent.trainer.samples import read_samples
from emberfl_agent.trainer.weights import layout_of
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.layout import sent
from tests.support.built_in import accuracy_after, resumes_exactly_after, times_named
from tests.support.trainer import Job, result_of

PARAMS = {"classes": ["red", "blue"], "size": 16, "validation": 0.25}


def paint(folder, numbers):
    for label, channel in (("red", 0), ("blue", 2)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            pixels = np.random.default_rng(number).integers(0, 128, (20, 24, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(folder / label / f"{number}.jpg")


def sides(data, **params):
    task = Images(PARAMS | params)
    return [set(found.ids()) for found in (task.dataset(data), task.validation_dataset(data))]


@pytest.fixture
def data(tmp_path):
    paint(tmp_path / "data", range(20))
    return tmp_path / "data"


@pytest.mark.parametrize("model", ["lenet", "alexnet"])
def test_it_learns(tmp_path, data, model):
    params = PARAMS | {"model": model}
    job = Job(tmp_path / "spool", "images", data, params=params, learning_rate=0.01)
    assert accuracy_after(job, rounds=1) == 1


def test_it_freezes_what_comes_before_train_from():
    model = Images(PARAMS | {"train_from": "hidden2"}).model()
    assert {name.partition(".")[0] for name in sent(layout_of(model))} == {"hidden2", "fc"}
    with pytest.raises(EmberError, match="choose from conv1, conv2, hidden1"):
        Images(PARAMS | {"train_from": "relu1"}).model()
    with pytest.raises(EmberError, match="not both"):
        Images(PARAMS | {"train_from": "fc", "head_only": True}).model()


def test_a_subclass_that_may_augment_has_no_fixed_inputs():
    class Flipped(Images):
        def expand(self, features):
            return super().expand(features).flip(-1)

    assert Images(PARAMS).fixed_inputs and not Flipped(PARAMS).fixed_inputs


def test_pictures_that_arrive_during_a_cut_wait_a_round(tmp_path, data):
    job = Job(tmp_path / "spool", "images", data, params=PARAMS, steps=30)
    training, validation = sides(data)
    assert resumes_exactly_after(job, lambda: paint(data, range(100, 120)))
    more_training, more_validation = sides(data)
    assert training < more_training and validation < more_validation
    assert not more_training & more_validation


def test_bad_files_are_named_once_and_the_round_goes_on(tmp_path, data, caplog):
    whole = (data / "red/0.jpg").read_bytes()
    bad = {"red/half.jpg": whole[:-60], "red/text.png": b"no", "red/empty.jpg": b""}
    bad |= {"red/.DS_Store": b"\0", "red/a.jpg.part": whole, "loose.jpg": whole}
    for name, content in bad.items():
        (data / name).write_bytes(content)
    (data / "green").mkdir()
    (data / "green/1.jpg").write_bytes(whole)
    (data / "red/loop").symlink_to(data)
    job = Job(tmp_path / "spool", "images", data, params=PARAMS | {"validation": 0})
    for number in (1, 2):
        assert result_of(job.work(f"round-{number}", round=number)).skipped_samples == 2
    assert [times_named(caplog, name) for name in [*bad, "'green'"]] == [1] * 7
    (data / "red/half.jpg").write_bytes(whole)
    assert result_of(job.work("mended", round=3)).skipped_samples == 1


def test_a_flood_of_stray_files_does_not_flood_the_log(caplog):
    for number in range(3 * files.MAX_NAMED):
        files.skipping(f"\x1b{number}.json", "it is part of a flood")
    assert len(caplog.messages) == files.MAX_NAMED + 1
    assert "not named" in caplog.messages[-1] and "\x1b" not in caplog.messages[0]


def test_a_device_that_lacks_a_class_agrees_on_the_others(data):
    (data / "blue").rename(data / "Blue")
    found = Images(PARAMS | {"classes": ["green", "blue"]}).dataset(data)
    assert {found[n][1] for n in range(len(found))} == {1}


def test_a_test_folder_is_the_validation_set_and_train_may_be_a_class(tmp_path):
    paint(tmp_path / "train", range(3))
    paint(tmp_path / "val", range(1))
    (tmp_path / "train/red").rename(tmp_path / "train/train")
    training, validation = sides(tmp_path, classes=["train", "blue"])
    assert len(training) == 6 and validation == {"val/blue/0.jpg:0"}


def test_a_test_folder_with_no_sample_moves_no_picture(data):
    before = sides(data)
    (data / "test/old").mkdir(parents=True)
    (data / "test/old/1.jpg").write_bytes((data / "red/0.jpg").read_bytes())
    assert sides(data) == before


def test_unlabelled_test_pictures_are_no_class(tmp_path):
    paint(tmp_path / "train", range(3))
    (tmp_path / "test").mkdir()
    (tmp_path / "train/red/0.jpg").rename(tmp_path / "test/0.jpg")
    found = class_folders.labelled(tmp_path, [".jpg"], None, Tally())
    assert {sample.label for sample in found} == {"red", "blue"}


def test_no_picture_turns_black_unnoticed(tmp_path):
    drawing = Image.new("RGBA", (16, 16), (0, 0, 0, 0))
    drawing.paste((0, 0, 0, 255), (0, 0, 8, 16))
    drawing.save(tmp_path / "a.png")
    assert Images(PARAMS).read(tmp_path / "a.png", 0)[0, 0].tolist() == [0] * 8 + [128] * 8
    Image.new("F", (16, 16), 0.5).save(tmp_path / "a.tif")
    with pytest.raises(EmberError, match="floating-point"):
        Images(PARAMS).read(tmp_path / "a.tif", 0)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "I;16", "turned"])
def test_the_same_picture_saved_another_way(tmp_path, mode):
    grey = Image.linear_gradient("L").resize((32, 32))
    grey.convert("RGB").save(tmp_path / "plain.png")
    exif = Image.Exif()
    if mode == "turned":
        other, exif[0x0112] = grey.rotate(90), 6
    elif mode == "I;16":
        other = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    else:
        other = grey.convert(mode)
    other.save(tmp_path / "other.png", exif=exif)
    task = Images(PARAMS)
    assert torch.equal(task.encode(tmp_path / "other.png"), task.encode(tmp_path / "plain.png"))


@pytest.mark.parametrize("model", ["lenet", "alexnet", "resnet18"])
def test_any_size(model):
    net = Images(PARAMS | {"model": model, "size": 75}).model()
    assert net(torch.zeros(2, 3, 75, 75)).shape == (2, 2)


def test_resnet18_has_the_published_tensors_and_only_its_head_travels():
    params = {"classes": list(range(1000)), "model": "resnet18", "head_only": True}
    model = Images(params).model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    layout = layout_of(model)
    assert len(layout) == 122 and layout["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)
    assert set(sent(layout)) == {"fc.weight", "fc.bias"}


def test_the_cache_keeps_what_was_used_last_within_its_bound():
    cache, made = FeatureCache(megabytes=1), []
    for key in "abacab":
        cache.get(key, lambda key=key: made.append(key) or torch.zeros(100_000))
    assert made == list("abcb")


GREYS = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        *((f"{bits}.tif", (GREYS << bits - 8).astype(np.uint16)) for bits in (8, 12, 16)),
        ("12.png", (GREYS << 4).astype(np.uint16)),
        ("8-in-32.tif", GREYS.astype(np.int32)),
        ("24-in-32.tif", (GREYS << 16).astype(np.int32)),
        ("low.tif", GREYS.astype(">u2")),
        ("signed.tif", (8 * GREYS - 1000).astype(np.int32)),
    ],
)
def test_a_picture_survives_whatever_range_its_camera_uses(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.abs(Images(PARAMS).read(tmp_path / name, 0)[0].numpy() - GREYS).max() <= 1


def greys_of(folder, pixels):
    Image.fromarray(pixels.astype(np.uint16)).save(folder / "a.png")
    return Images(PARAMS).read(folder / "a.png", 0)[0].numpy()


@pytest.mark.parametrize(
    ("black", "step", "greys"),
    [(0, 4, 64), (0, 17, 32), (0, 64, 64), (2000, 1, 64), (29_000, 3, 64), (65_280, 1, 32)],
)
def test_a_picture_in_a_small_part_of_its_range_does_not_fade(tmp_path, black, step, greys):
    read = greys_of(tmp_path, black + step * GREYS)
    assert len(np.unique(read)) >= greys and np.corrcoef(read.flat, GREYS.flat)[0, 1] > 0.999


@pytest.mark.parametrize(
    ("white", "means"), [(4096, (300, 900, 1100, 3800)), (65_536, (4300, 8000, 30_000, 58_000))]
)
def test_a_picture_of_low_contrast_keeps_its_brightness(tmp_path, white, means):
    for mean in means:
        pixels = np.random.default_rng(0).normal(mean, mean / 60, (16, 16))
        assert greys_of(tmp_path, pixels).mean() == pytest.approx(256 * mean / white, abs=1)


def test_more_light_never_gives_a_darker_picture(tmp_path):
    means = [greys_of(tmp_path, GREYS * top // 255).mean() for top in range(5000, 65_536, 1000)]
    assert np.diff(means).min() > -0.1 and means[-1] > 120


@pytest.mark.parametrize("alpha", [False, True])
def test_twelve_bits_of_colour_survive(tmp_path, alpha):
    colours = np.stack([GREYS, GREYS.T, 255 - GREYS], axis=2)
    pixels = np.dstack([colours << 4, *[np.full((16, 16), 65535)] * alpha])
    lines = b"".join(b"\0" + line.tobytes() for line in pixels.astype(">u2"))
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 16, 16, 16, 2 + 4 * alpha, 0, 0, 0),
        b"IDAT" + zlib.compress(lines),
    ]
    framed = (
        struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in [*chunks, b"IEND"]
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert (Images(PARAMS).read(tmp_path / "a.png", 0).permute(1, 2, 0).numpy() == colours).all()


def test_sixteen_bit_colours_in_planes_are_refused_and_not_misread(tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.tif", tiffinfo={284: 2})
    eight, sixteen = (struct.pack("<3H", *[bits] * 3) for bits in (8, 16))
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes().replace(eight, sixteen))
    with pytest.raises(EmberError, match="separate planes"):
        Images(PARAMS).read(tmp_path / "a.tif", 0)


def test_levels_keep_pictures_on_one_scale(tmp_path):
    task = Images(PARAMS | {"levels": [20, 40]})
    for heat, grey in ((25, 64), (30, 128), (99, 255)):
        Image.new("F", (16, 16), heat).save(tmp_path / "a.tif")
        assert task.read(tmp_path / "a.tif", 0).unique().tolist() == [grey]


def test_other_names_of_jpeg_are_samples_and_a_file_servers_copies_are_not(data):
    before, whole = set.union(*sides(data)), (data / "red/0.jpg").read_bytes()
    copies = ["red/@eaDir/0.jpg/SYNOPHOTO_THUMB_M.jpg", "red/#recycle/0.jpg", "$RECYCLE.BIN/0.jpg"]
    for name in ["red/a.jfif", "red/b.JPE", *copies]:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(whole)
    assert set.union(*sides(data)) - before == {"red/a.jfif:0", "red/b.JPE:0"}


def trouble_after_reading(data):
    found = Images(PARAMS).dataset(data)
    read_samples(found, range(len(found)))
    return found.trouble


def test_a_bad_file_and_notes_beside_the_pictures_are_no_trouble(data):
    for path in list(data.glob("*/*.jpg")):
        path.with_suffix(".json").write_text("{}")
        path.with_suffix(".dng").write_text("its raw twin")
    (data / "red/1.jpg").write_bytes(b"no")
    assert trouble_after_reading(data) is None


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "unreadable_files"),
        (lambda path: path.write_bytes(b""), "unreadable_files"),
        (lambda path: path.rename(path.with_suffix(".HEIC")), "other_formats"),
    ],
)
def test_a_class_that_cannot_be_read_is_trouble(data, spoil, cause):
    for path in list(data.glob("blue/*")):
        spoil(path)
    trouble = trouble_after_reading(data)
    assert (trouble.share, trouble.causes, trouble.lost_classes) == (0.5, (cause,), ("blue",))
    assert "50%" in trouble.sentence() and "'blue'" in trouble.sentence()


def test_a_class_that_the_job_lacks_is_trouble_but_is_not_named(data):
    (data / "secret").mkdir()
    for number in range(5):
        (data / f"blue/{number}.jpg").rename(data / f"secret/{number}.jpg")
    trouble = trouble_after_reading(data)
    assert (trouble.share, trouble.unlisted_classes) == (0.12, 1)
    assert "secret" not in trouble.model_dump_json()
