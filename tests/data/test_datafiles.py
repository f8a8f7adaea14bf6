import io
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from PIL import Image
from torch import nn

from edgequant import Error
from edgequant._build.pixels import Pixels
from edgequant._data.files import Input, images, inputs_of, read_samples

RGB = [Input("x", (1, 3, 6, 8))]
BYTES = np.random.default_rng(0).integers(0, 256, (20, 3, 6, 8), np.uint8)
CLEAN = BYTES.astype(np.float32)
PHOTO = Image.fromarray(BYTES[0].transpose(1, 2, 0))
GREY = Image.fromarray(BYTES[0, 0])


def read(path, inputs=RGB, **options):
    arrays = [np.concatenate(parts) for parts in zip(*read_samples(path, inputs, **options), strict=True)]
    return arrays[0] if len(arrays) == 1 else arrays


def saved(folder, array, name="data.npy"):
    np.save(folder / name, array)
    return folder / name


@pytest.mark.parametrize(
    "stored",
    [
        CLEAN,
        CLEAN.astype(np.float64),
        CLEAN.astype(np.float16),
        CLEAN.astype(">f4"),
        CLEAN.astype(np.int64),
        CLEAN.transpose(0, 2, 3, 1),
        CLEAN[:, None],
        np.asfortranarray(CLEAN),
    ],
    ids=["clean", "float64", "float16", "big-endian", "int64", "channels last", "batches", "column-major"],
)
def test_every_form_of_an_array_gives_the_clean_one(tmp_path, stored):
    (tmp_path / "each").mkdir()
    for index, sample in enumerate(stored):
        saved(tmp_path / "each", sample, f"{index}.npy")
    np.savez_compressed(tmp_path / "data.npz", labels=np.arange(20), names=np.array([None]), features=stored)
    for path in (saved(tmp_path, stored), tmp_path / "each", tmp_path / "data.npz"):
        got = read(path)
        assert got.dtype == np.float32 and np.array_equal(got, CLEAN)


def test_one_channel_needs_no_axis_but_height_and_width_are_never_swapped(tmp_path):
    grey = [Input("x", (1, 1, 6, 8))]
    for stored in (CLEAN[:, 0], CLEAN[:, 0, :, :, None]):
        assert np.array_equal(read(saved(tmp_path, stored), grey), CLEAN[:, :1])
    with pytest.raises(Error, match=r"shape \[20, 1, 8, 6\].*\[1, 6, 8\]"):
        read(saved(tmp_path, CLEAN[:, :1].swapaxes(2, 3)), grey)


def test_channels_move_last_for_a_model_that_takes_them_so(tmp_path):
    assert np.array_equal(read(saved(tmp_path, CLEAN), [Input("x", (1, 6, 8, 3))]), CLEAN.transpose(0, 2, 3, 1))


def test_bytes_are_pixels_only_if_the_user_says_how(tmp_path):
    path = saved(tmp_path, BYTES.transpose(0, 2, 3, 1))
    with pytest.raises(Error, match=r"uint8.*scale is unknown.*--white"):
        read(path)
    assert np.array_equal(read(path, pixels=Pixels(white=255)), CLEAN)
    got = read(path, pixels=Pixels(mean=(0.1, 0.2, 0.3), std=(0.5,)))
    np.testing.assert_allclose(got[:, 2], (CLEAN[:, 2] / 255 - 0.3) / 0.5, atol=1e-6)
    assert np.array_equal(read(path, [Input("ids", (1, 3, 6, 8), "int64")]), BYTES)


def test_several_inputs_are_found_by_name_by_order_or_by_choice(tmp_path):
    inputs, path = [*RGB, Input("state", (2, 1, 4))], tmp_path / "data.npz"
    states = np.arange(160.0).reshape(20, 2, 1, 4)
    for args, named, keys in [
        ((), {"state": states, "x": CLEAN}, ()),
        ((CLEAN, states), {}, ()),
        ((), {"b": states, "a": CLEAN}, ("a", "b")),
    ]:
        np.savez(path, *args, **named)
        batches = list(read_samples(path, inputs, keys=keys))
        assert np.array_equal([x[0] for x, _ in batches], CLEAN) and np.array_equal([s for _, s in batches], states)
    with pytest.raises(Error, match=r"takes \['x', 'state'\].*holds \['b', 'a'\]"):
        read(path, inputs)
    np.savez(path, x=CLEAN, state=states[:3])
    with pytest.raises(Error, match="different numbers of samples"):
        read(path, inputs)


def test_two_arrays_that_could_be_the_input_are_ambiguous(tmp_path):
    np.savez(tmp_path / "data.npz", train=CLEAN, test=CLEAN)
    with pytest.raises(Error, match="--array"):
        read(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (np.array([{}, {}]), "pickled objects"),
        (CLEAN[:0], "is empty"),
        (CLEAN[:, :, :5], r"shape \[20, 3, 5, 8\]"),
        (CLEAN.astype(np.complex64), "real numbers"),
        (CLEAN.astype(np.int16), "scale is unknown"),
    ],
    ids=range(5),
)
def test_an_unusable_array_is_refused_before_it_is_read(tmp_path, stored, cause):
    with pytest.raises(Error, match=cause):
        read_samples(saved(tmp_path, stored), RGB)


def test_paths_that_hold_no_usable_data(tmp_path):
    for name, cause in [("absent", "does not exist"), (".", "holds no data")]:
        with pytest.raises(Error, match=cause):
            read(tmp_path / name)
    whole = saved(tmp_path, CLEAN).read_bytes()
    for name, cause in [("a.pt", "pickle"), ("a.mat", "not a kind"), ("a.npy", "too short"), ("a.png", "as an image")]:
        (tmp_path / name).write_bytes(whole[:-1])
        with pytest.raises(Error, match=f"{name}.*{cause}"):
            read_samples(tmp_path / name, RGB)
    with pytest.raises(Error, match="both images and arrays"):
        read(tmp_path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([".npy", ".npz", ".png"]), st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_file_gives_samples_or_an_error(tmp_path_factory, ending, start, length, patch):
    whole = io.BytesIO()
    if ending == ".png":
        PHOTO.save(whole, "PNG")
    else:
        (np.save if ending == ".npy" else np.savez_compressed)(whole, CLEAN[:1])
    path = tmp_path_factory.getbasetemp() / f"damaged{ending}"
    path.write_bytes(whole.getvalue()[:start] + patch + whole.getvalue()[start + length :])
    with suppress(Error):
        assert read(path).shape == (1, 3, 6, 8)


@pytest.mark.parametrize("write", [np.save, np.savez_compressed])
def test_memory_does_not_grow_with_the_samples(tmp_path, write):
    write(tmp_path / "data", np.zeros((1000, 3, 32, 32), np.float32))
    tracemalloc.start()
    count = sum(len(x) for (x,) in read_samples(tmp_path, [Input("x", (1, 3, 32, 32))]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < 100 * 3 * 32 * 32 * 4


def test_a_limit_spreads_over_all_the_files(tmp_path):
    saved(tmp_path, CLEAN[:7], "a.npy")
    saved(tmp_path, CLEAN[7:], "b.npy")
    assert np.array_equal(read(tmp_path, limit=4), CLEAN[::5])
    names = read_samples(tmp_path, RGB, limit=4).names()
    assert names == [str(tmp_path / name) for name in ("a.npy[0]", "a.npy[5]", "b.npy[3]", "b.npy[8]")]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return PHOTO.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


SIXTEEN_BITS = Image.fromarray(BYTES[0, 0].astype(np.uint16) * 257)


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("plain.png", PHOTO, {}, BYTES[0]),
        ("alpha.PNG", PHOTO.convert("RGBA"), {}, BYTES[0]),
        ("palette.png", PHOTO.quantize(), {"transparency": bytes([255, 128] * 24)}, BYTES[0]),
        ("cmyk.tif", PHOTO.convert("CMYK"), {}, BYTES[0]),
        ("turned.png", *turned(), BYTES[0]),
        ("grey.bmp", GREY, {}, BYTES[0, [0, 0, 0]]),
        ("grey alpha.png", GREY.convert("LA"), {}, BYTES[0, [0, 0, 0]]),
        ("deep.png", SIXTEEN_BITS, {}, BYTES[0, [0, 0, 0]]),
        ("deep.tiff", SIXTEEN_BITS, {}, BYTES[0, [0, 0, 0]]),
        ("deep.pgm", SIXTEEN_BITS, {}, BYTES[0, [0, 0, 0]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_every_form_of_an_image_gives_the_clean_one(tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    assert np.array_equal(read(tmp_path), expected[None].astype(np.float32) / 255)
    assert images.image_size(tmp_path / name) == (6, 8)


def test_an_untidy_folder_of_images(tmp_path):
    for name, size in [
        ("b/café 1.JPG", (30, 9)),
        ("a/10.png", (8, 6)),
        ("a/9.webp", (5, 50)),
        (".cache/x.png", (8, 6)),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", size, (255, 0, 0)).save(tmp_path / name)
    for stray in ("._a.jpg", ".DS_Store", "labels.txt", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert read_samples(tmp_path, RGB).names() == [str(tmp_path / n) for n in ("a/9.webp", "a/10.png", "b/café 1.JPG")]
    np.testing.assert_allclose(read(tmp_path).mean((2, 3)), [[1, 0, 0]] * 3, atol=0.02)
    np.testing.assert_allclose(read(tmp_path, [Input("x", (1, 4, 5, 1))]), np.full((3, 4, 5, 1), 0.299), atol=0.02)


@pytest.mark.parametrize("size", [(50, 37), (23, 61), (16, 16)])
def test_cropping_is_torchvisions(tmp_path, size):
    transforms = pytest.importorskip("torchvision.transforms.functional")
    photo = PHOTO.resize(size)
    photo.save(tmp_path / "a.png")
    expected = transforms.to_tensor(transforms.center_crop(transforms.resize(photo, 18), 16))
    got = read(
        tmp_path, [Input("x", (1, 3, 16, 16))], pixels=Pixels(resize="crop", crop_fraction=0.875, filter="bilinear")
    )
    assert np.array_equal(got[0], expected)


@pytest.mark.parametrize("side", [9_000, 12_000, 30_000])
@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(Error, match=r"huge.pgm has more than 80,000,000 pixels"):
        read_samples(tmp_path, RGB)


def convolutional(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("stored", "channels"),
    [(CLEAN, 3), (CLEAN[0], 3), (BYTES.transpose(0, 2, 3, 1), 3), (CLEAN[:, None], 3), (CLEAN[:, 0], 1)],
    ids=range(5),
)
def test_the_model_shows_how_an_array_lies_and_is_left_as_it_was(tmp_path, stored, channels):
    model = convolutional(channels)
    assert inputs_of(model, saved(tmp_path, stored)) == (Input("input", (1, channels, 6, 8)),)
    assert model.training and model[1].num_batches_tracked == 0


def test_the_model_shows_types_and_channels(tmp_path):
    assert inputs_of(nn.Embedding(256, 2), saved(tmp_path, BYTES[:, 0, 0])) == (Input("input", (1, 8), "int64"),)
    PHOTO.save(tmp_path / "a.png")
    assert inputs_of(convolutional(1), tmp_path / "a.png") == (Input("input", (1, 1, 6, 8)),)


def test_axes_of_size_one_make_no_reading_ambiguous(tmp_path):
    for name in ("a.npy", "b.npy"):
        saved(tmp_path, CLEAN[0, 0, 0], name)
    assert inputs_of(nn.Linear(8, 2), tmp_path) == (Input("input", (1, 8)),)


def test_an_exported_program_states_its_inputs():
    batch = {"input": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(nn.Linear(4, 2), (torch.zeros(2, 4),), dynamic_shapes=batch)
    assert inputs_of(program, "unread") == (Input("input", (2, 4)),)


def test_a_shape_that_cannot_be_told_is_asked_for(tmp_path):
    with pytest.raises(Error, match=r"does not run.*channels.*--input-shape"):
        inputs_of(convolutional(5), saved(tmp_path, CLEAN))
    saved(tmp_path, CLEAN, "more.npy")
    with pytest.raises(Error, match=r"both as float32\[1, 3, 6, 8\] and as float32\[1, 20, 3, 6, 8\]"):
        inputs_of(nn.Linear(8, 2), tmp_path)
    (tmp_path / "photos").mkdir()
    PHOTO.save(tmp_path / "photos/a.png")
    PHOTO.resize((9, 9)).save(tmp_path / "photos/b.png")
    with pytest.raises(Error, match=r"differ in size.*--input-shape"):
        inputs_of(convolutional(), tmp_path / "photos")
