"""The reported files in ../shared/data. Each case in faults/ holds one photo of a bear, saved in an unusual way."""

import numpy as np
import pytest

from stt_lib.index.gallery import open_gallery, resolve_reference
from stt_lib.media.directories import scan_directory
from stt_lib.media.images import load_image
from tests.conftest import SHARED

pytestmark = pytest.mark.shared
FAULTS = SHARED / "data" / "faults"
MISREADS = SHARED / "data" / "misreads"
CASES = "managed-folders raw jpeg-xl camcorder no-end-marker bad-exif large-metadata white-is-zero".split()


def load_grey_levels(item):
    return np.asarray(load_image(item).convert("L").resize((32, 32))).ravel()


@pytest.mark.parametrize("case", CASES)
def test_each_case_is_one_item_that_shows_the_bear(case):
    [item] = scan_directory(FAULTS / case, "both")
    assert np.corrcoef(load_grey_levels(item), load_grey_levels(scan_directory(FAULTS / "copies")[0]))[0, 1] > 0.9


def test_the_submission_is_refused_with_each_rule(stt):
    result = stt("score", "cirr/test1", FAULTS / "submission" / "cirr-test1.json", "--data-root", SHARED / "data")
    assert result.code == 1 and all(rule in result.err for rule in ('no "version"', 'no "metric"', "fewer than 50"))


def test_the_reported_misreads(file_metadata, caplog):
    galleries = {
        case.name: open_gallery(case / "gallery", file_metadata, "both") for case in MISREADS.iterdir() if case.is_dir()
    }
    reference = resolve_reference(MISREADS / "resaved-copy" / "gallery" / "IMG_0030.jpg", ())
    copies = galleries["resaved-copy"].find_resaved_copies(reference, file_metadata)
    assert sorted(copies) == ["IMG_0030.jpg", "takeout/IMG_0030.jpg"]
    assert [file.id for file in galleries["live-photo"].files["IMG_0021.HEIC"]] == ["IMG_0021.HEIC", "IMG_0021.MOV"]
    assert "album.tif#page=3" in [item.id for item in galleries["later-page"].items]
    assert load_grey_levels(galleries["false-preview"].files["SDIM0001.dng"][0]).std() > 20
    assert [message.partition(",")[0] for message in caplog.messages] == ["4 files are not on this disk"]
