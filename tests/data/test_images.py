import hashlib
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gcdbench
from gcdbench import InputError
from gcdbench.data.images import Picture, find_faults
from gcdbench.data.split import load_split
from support import build, tiny_config
from trees import encoded, noise, write

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (8, 1))


def pixels_of(content, name="a.JPEG", side=None):
    picture = Picture(name, write(name, content).absolute())
    assert not find_faults([picture])
    return np.asarray(picture.open(side))


def test_a_file_that_is_damaged_after_it_was_hashed_is_hashed_and_checked_again():
    picture = Picture("a", write("a.png", encoded(noise(0))).absolute())
    sound = picture.digest()
    assert picture.fault(decode=False) is None
    write("a.png", b"no image")
    assert sound != picture.digest() == hashlib.sha256(b"no image").hexdigest()
    assert "not a readable image" in picture.fault(decode=False)


def png_claiming(width, height):
    content = encoded(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("values", "form"),
    [
        (RAMP, "PNG"),
        (RAMP.astype(np.uint16) * 257, "PNG"),
        (RAMP.astype(np.uint16) * 257, "TIFF"),
        ((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.int32) * 1000, "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
    ],
    ids=lambda each: str(getattr(each, "dtype", each)),
)
def test_grey_of_any_depth_keeps_its_shades_whatever_the_files_name(values, form):
    assert (pixels_of(encoded(Image.fromarray(values), form)) == RAMP[..., None]).all()


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_16_bit_file_that_uses_fewer_bits_keeps_its_contrast(bits, form):
    shallow = Image.fromarray(RAMP.astype(np.uint16) << (bits - 8))
    assert (pixels_of(encoded(shallow, form)) == RAMP[..., None]).all()


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_16_bit_colour_keeps_its_contrast(bits):
    colours = np.stack([RAMP, RAMP // 2, 255 - RAMP], axis=-1)
    rows = b"".join(b"\0" + row.tobytes() for row in (colours.astype(np.uint16) << (bits - 8)).astype(">u2"))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 16, 8, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    png = b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    assert (pixels_of(b"\x89PNG\r\n\x1a\n" + png) == colours).all()


def greys(form="PNG", **levels):
    for name, level in levels.items():
        write(f"d/{name}/1.png", encoded(Image.fromarray(np.full((8, 8), level, np.uint16)), form))


def shades(**params):
    images = load_split(build("dataset", "folder", root="d", **params)).visible.images
    return {each.name.split("/")[0]: each.open().getpixel((0, 0))[0] for each in images.pictures}, images


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_the_16_bit_images_of_a_dataset_share_one_depth_which_is_in_the_key(form):
    greys(form, dark=240, bright=4000, unlabelled=960)
    found, images = shades()
    assert (found, images.bit_depth) == ({"dark": 15, "bright": 250, "unlabelled": 60}, 12)
    deeper, others = shades(bit_depth=14)
    assert deeper == {"dark": 3, "bright": 62, "unlabelled": 15}
    assert others.digests == images.digests
    assert others.fingerprint != images.fingerprint == shades(bit_depth=12)[1].fingerprint


@pytest.mark.parametrize(
    ("background", "bright", "depth"),
    [
        (4000, np.s_[0, 0], 12),
        (250, np.s_[::16, ::16], 8),
        (4000, np.s_[::8, ::8], 16),
        (1000, np.s_[3:5, 3:5], 16),
        (100, np.s_[::16, ::16], 16),
    ],
    ids=["a hot pixel", "several", "over 1%", "a small spot", "lone pixels in the dark"],
)
@pytest.mark.parametrize("place", ["a", "unlabelled"])
def test_hot_pixels_do_not_set_the_depth_but_a_sparse_signal_does(background, bright, depth, place):
    greys(a=background, b=background - 1, unlabelled=background - 2)
    values = np.full((64, 64), 50, np.uint16)
    values[bright] = 65535
    write(f"d/{place}/2.png", encoded(Image.fromarray(values)))
    found, images = shades()
    assert (images.bit_depth, found["b"]) == (depth, pytest.approx(background >> (depth - 8), abs=1))


def test_a_trained_model_reads_new_images_at_the_depth_of_its_dataset(out):
    greys(dark=240, bright=4000, unlabelled=960)
    (record,) = gcdbench.run(
        tiny_config(
            dataset="folder", dataset__root="d", method="frozen", evaluator="ss-kmeans", num_classes=2
        ),
        out,
    ).records
    assert gcdbench.predict(out, "d/dark").assignments["category"].tolist() == ["dark"]
    model = gcdbench.load_model(out)
    with Image.open("d/dark/1.png") as opened:
        file, image, plain = model.preprocess(["d/dark/1.png", opened, Image.new("L", (8, 8), 15)])
    assert (record.bit_depth, file.equal(plain), image.equal(plain)) == (12, True, True)


def test_hot_pixels_saturate_but_an_image_of_a_greater_depth_is_refused():
    values = np.full((16, 16), 1600, np.uint16)
    values[0, 0] = 65535
    picture = Picture("", write("a.png", encoded(Image.fromarray(values))).absolute(), bit_depth=12)
    assert np.asarray(picture.open())[0, :2, 0].tolist() == [255, 100]
    with pytest.raises(InputError, match=r"read at 10 bits.*dataset\.bit_depth"):
        replace(picture, bit_depth=10).open()


@pytest.mark.parametrize("codec", [34712, 50002], ids=["JPEG 2000", "JPEG XL"])
def test_a_tiff_with_an_unsupported_codec_is_not_called_damaged(codec):
    tag = struct.pack("<HHI", 259, 3, 1)
    content = encoded(noise(0), "TIFF").replace(tag + b"\1\0", tag + struct.pack("<H", codec))
    (fault,) = find_faults([Picture("", write("a.tif", content).absolute())]).values()
    assert "save it as" in fault
    assert "damaged" not in fault


def test_cmyk_keeps_its_colour():
    image = Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK")
    assert np.abs(pixels_of(encoded(image, "JPEG", quality=95)).astype(int) - (200, 30, 90)).max() <= 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 255))
    image.putpixel((1, 0), (0, 0, 0, 0))
    assert pixels_of(encoded(image.convert(mode))).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF"])
def test_exif_rotation_is_applied(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = pixels_of(encoded(noise(0), form, exif=exif))
    assert (upright == np.rot90(pixels_of(encoded(noise(0), form)), -1)).all()


def test_only_a_far_larger_jpeg_is_decoded_at_a_fraction_and_it_looks_the_same():
    content = encoded(noise(0).resize((1200, 900), Image.Resampling.BICUBIC), "JPEG")
    whole, fraction = pixels_of(content, side=224), pixels_of(content, side=56)
    assert (whole.shape, fraction.shape) == ((900, 1200, 3), (225, 300, 3))
    first, second = (
        np.asarray(Image.fromarray(each).resize((85, 64)), dtype=int) for each in (whole, fraction)
    )
    assert np.abs(first - second).mean() < 1


BAD = {
    "cut.jpg": (encoded(noise(1, (64, 64)), "JPEG")[:-200], "damaged"),
    "empty.png": (b"", "not a readable image"),
    "huge.png": (png_claiming(60_000, 60_000), "over the limit of 178,956,970 pixels"),
    "phone.heic": (
        b"\0\0\0\x18ftypheic",
        "not a readable image, or in an unsupported format; save it as JPEG",
    ),
    "thin.png": (encoded(noise(1, (1, 5000))), "5000 x 1 pixels"),
}


@pytest.mark.parametrize("names", [list(BAD), ["cut.jpg"]], ids=["all", "with sound headers"])
def test_a_benchmark_lists_all_unreadable_images_before_any_work(names, out, tmp_path):
    for row in range(8):
        write(f"d/{row % 2}/{row}.png", encoded(noise(row)))
    for name in names:
        write(f"d/1/{name}", BAD[name][0])
    with pytest.raises(InputError) as caught:
        gcdbench.run(tiny_config(dataset="folder", dataset__root="d"), out)
    lines = str(caught.value).splitlines()[1:]
    assert len(lines) == len(names)
    assert all(f"{name}: {BAD[name][1]}" in line for name, line in zip(names, lines, strict=True))
    assert list(tmp_path.iterdir()) == [Path("d").absolute()]
