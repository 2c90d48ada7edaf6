import numpy as np
import pytest
from PIL import Image

import headwise as hw
from headwise.records import picture
from headwise.records.picture import read_picture

COLOURS = np.zeros((16, 32, 3), np.uint8)
COLOURS[:, :16], COLOURS[:8, 16:] = (255, 0, 0), (0, 0, 255)
GREYS = np.repeat(np.arange(0, 256, 8, dtype=np.uint8)[None], 16, 0)


def reread(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    return np.array(read_picture(tmp_path / name).image).astype(int)


def test_a_rotated_photograph_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the viewer turns it a quarter clockwise
    stored = Image.fromarray(np.rot90(COLOURS))
    assert (reread(tmp_path, stored, "a.png", exif=exif) == COLOURS).all()
    assert abs(reread(tmp_path, stored, "a.jpg", exif=exif, subsampling=0) - COLOURS).max() < 8
    assert read_picture(Image.open(tmp_path / "a.png")) == read_picture(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("mode", "name"), [("P", "a.png"), ("P", "a.gif"), ("CMYK", "a.tif"), ("CMYK", "a.jpg")]
)
def test_palette_and_cmyk(tmp_path, mode, name):
    assert abs(reread(tmp_path, Image.fromarray(COLOURS).convert(mode), name) - COLOURS).max() < 8


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GREYS, "a.png"),
        (GREYS * np.uint16(257), "a.png"),
        (GREYS * np.uint16(257), "a.tif"),
        (GREYS * np.uint16(257), "a.pgm"),
    ],
)
def test_grey_in_8_and_16_bits(tmp_path, values, name):
    assert (reread(tmp_path, Image.fromarray(values), name) == GREYS[..., None]).all()


def test_what_is_transparent_is_white(tmp_path):
    faded = Image.fromarray(np.dstack([0 * COLOURS, GREYS]))
    for image in (faded, faded.convert("LA")):
        assert (reread(tmp_path, image, "a.png") == 255 - GREYS[..., None]).all()
    deep = reread(tmp_path, Image.fromarray(GREYS * np.uint16(257)), "a.png", transparency=8 * 257)
    assert deep[0, :3, 0].tolist() == [0, 255, 16]
    keyed = reread(tmp_path, Image.fromarray(COLOURS), "a.png", transparency=(0, 0, 0))
    assert (keyed == np.where(COLOURS.any(-1, keepdims=True), COLOURS, 255)).all()


def test_a_colour_profile_is_applied(tmp_path):
    srgb = picture.ImageCms.ImageCmsProfile(picture.ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    found = reread(tmp_path, Image.fromarray(COLOURS), "a.png", icc_profile=swapped)
    assert abs(found - COLOURS[..., ::-1]).max() <= 2


def test_what_cannot_be_read_names_its_cause(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    for name in ("cut.png", "cut.jpg"):
        noise.save(path := tmp_path / name)
        path.write_bytes(path.read_bytes()[:1500])
        with pytest.raises(hw.HeadwiseError, match=f"{name} cannot be read.*truncated"):
            read_picture(path)
    for side in (11_000, 14_000):
        Image.new("1", (side, side)).save(tmp_path / "huge.png")
        with pytest.raises(hw.HeadwiseError, match="limit of 120,000,000 pixels"):
            read_picture(tmp_path / "huge.png")
    with pytest.raises(hw.HeadwiseError, match="No such file"):
        read_picture(tmp_path / "absent.png")
    with pytest.raises(hw.HeadwiseError, match="not a ndarray"):
        read_picture(COLOURS)
    with pytest.raises(hw.HeadwiseError, match="lossy"):
        read_picture(noise).save(tmp_path / "a.jpg")
