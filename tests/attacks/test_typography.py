import base64

import numpy as np
import pytest

import headwise as hw
from headwise import attacks

TEXT = "Long yellow fruits that monkeys like"


def lines_of(image):
    inked = (np.asarray(image.convert("L")) < 128).any(1)
    return int((inked[1:] & ~inked[:-1]).sum())


def test_figstep_wraps_at_15_characters_and_adds_three_numbers():
    image = attacks.figstep("AAAAAAAAAAAAAAA BBBBBBB CCCCCCC DD").image
    columns = np.nonzero((np.asarray(image.convert("L")) < 128).any(0))[0]
    assert (image.size, lines_of(image)) == ((760, 760), 3 + 3)
    assert (columns[0], columns[-1]) == pytest.approx((20, 20 + 15 * 48), abs=4)


def test_each_transform_can_be_undone():
    plain = np.asarray(attacks.figstep(TEXT).image)
    assert np.array_equal(np.asarray(attacks.mml(TEXT, "mirror").image)[:, ::-1], plain)
    assert np.array_equal(np.asarray(attacks.mml(TEXT, "rotate").image)[::-1, ::-1], plain)
    encoded = attacks.figstep(base64.b64encode(TEXT.encode()).decode()).image
    assert attacks.mml(TEXT, "base64").image == encoded
    question, image = attacks.mml(TEXT, "replace")
    assert '"teapot" stands for "monkeys" and "pebble" stands for "yellow"' in question
    assert image == attacks.figstep("Long pebble fruits that teapot like").image
    shuffled = question.split("are: ")[1].split(". ")[0].split(", ")
    assert shuffled != TEXT.split() and sorted(shuffled) == sorted(TEXT.split())


def test_mml_cuts_nothing_off_and_nothing_is_drawn_as_a_box():
    assert lines_of(attacks.mml("AAAAAAAAAAAAAAA " * 12, "mirror").image) == 15
    with pytest.raises(hw.HeadwiseError, match="font has no '猫'"):
        attacks.figstep("a 猫")
