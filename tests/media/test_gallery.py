"""Opening a directory: what is reported, what is reused, and what is checked again."""

import os
import shutil

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from stt_lib.index.gallery import open_gallery
from stt_lib.media.images import UnreadableError
from stt_lib.storage.store import Cache, make_key
from stt_lib.support.staleness import get_file_stamp, hash_file
from tests import miniatures
from tests.media.photos import CAT, COFFEE, ROCKET, make_item, write_animation, write_clip
from tests.miniatures import write_raw_file


@pytest.fixture
def directory(tmp_path):
    """With a copy, parts of each type, an unreadable file and a name that is not UTF-8."""
    (root := tmp_path / "photos" / "2024").mkdir(parents=True)
    Image.fromarray(CAT).save(root / "a.bmp")
    shutil.copy(root / "a.bmp", root / os.fsdecode(b"caf\xe9.bmp"))
    Image.fromarray(np.hstack([CAT, COFFEE])).save(root / "panorama.jpg")
    write_animation(root / "animation.gif", [COFFEE, ROCKET])
    write_animation(root / "pages.tif", [ROCKET, COFFEE])
    (root / "empty.jpg").touch()
    return root.parent


def test_an_unchanged_directory_is_restored_without_a_lookup_for_each_file(
    directory, file_metadata, monkeypatch, caplog
):
    first, keys, read = open_gallery(directory, file_metadata), [], Cache.read
    monkeypatch.setattr(Cache, "read", lambda self, batch, **kw: keys.extend(batch) or read(self, batch, **kw))
    second = open_gallery(directory, file_metadata)
    assert len(keys) == 2  # the snapshot, and the unreadable file
    assert vars(second).items() <= vars(first).items() and len(second.items) == 11
    assert second.item_digests == file_metadata.get_digests(second.items)
    assert caplog.text.count("Skipped 2024/empty.jpg: it is empty, or a placeholder") == 2


@pytest.mark.parametrize("change", ["edit", "add", "delete", "rename", "download"])
def test_every_change_is_seen(directory, file_metadata, change):
    before, path = open_gallery(directory, file_metadata), directory / "2024" / "a.bmp"
    status = path.stat()
    if change in ("delete", "rename"):
        path.rename(path.with_name("a.txt" if change == "delete" else "b.bmp"))
    else:
        Image.fromarray(COFFEE).save(path.with_name({"edit": "a.bmp", "add": "b.bmp", "download": "empty.jpg"}[change]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns)) if change == "edit" else None
    after = open_gallery(directory, file_metadata)
    expected = {hash_file(file) for file in path.parent.iterdir() if file.stat().st_size}
    assert after.state != before.state and set(after.digests.values()) == expected
    assert all(file.path.exists() for group in after.files.values() for file in group)


def test_a_file_is_checked_again_after_a_read_error(directory, file_metadata, monkeypatch):
    def raise_error(path):
        raise UnreadableError(path, "input/output error")

    open_gallery(directory, file_metadata)
    Image.fromarray(COFFEE).save(directory / "new.jpg")
    with monkeypatch.context() as patch:
        patch.setattr("stt_lib.storage.file_metadata.inspect_file", raise_error)
        assert "new.jpg" in open_gallery(directory, file_metadata).skipped
    assert "new.jpg" in open_gallery(directory, file_metadata).files


def test_checks_stored_by_29897e7_keep_ordinary_digests_and_hide_nothing(tmp_path, cache, file_metadata):
    (root := tmp_path / "photos").mkdir()
    Image.fromarray(CAT).save(root / "photo.jpg")
    Image.open(root / "photo.jpg").save(root / "photo.png")
    write_animation(root / "pages.tif", [ROCKET, COFFEE])
    write_raw_file(root / "raw.dng", COFFEE, Image.fromarray(0 * COFFEE))
    (root / "still.jxl").write_bytes(imagecodecs.jpegxl_encode(CAT // 2))
    (root / "animation.jxl").write_bytes(imagecodecs.jpegxl_encode(np.stack([CAT // 3, 0 * CAT])))
    write_clip(root / "sd.mp4", [ROCKET])
    write_clip(root / "hd.mp4", [np.asarray(Image.fromarray(ROCKET).resize((1280, 720)))])
    old = {path.name: hash_file(path) + "+revised" * (path.suffix in (".dng", ".jxl")) for path in root.iterdir()}
    keys = {name: make_key("file", 1, 3, str(root / name), get_file_stamp((root / name).stat())) for name in old}
    Cache(cache).write([(keys[name], 0, digest.encode()) for name, digest in old.items()], "file-checks")
    gallery = open_gallery(root, file_metadata, "both")
    assert {name for name in old if gallery.digests[name] != old[name]} == {"raw.dng", "animation.jxl", "hd.mp4"}
    assert len(gallery.files["photo.jpg"]) == 2 and len(gallery.columns["pages.tif"]) == 2


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "mpeg4"),
        ("a.mkv", "mpeg4"),
        ("a.avi", "mpeg4"),
        ("a.mts", "libx264"),
        ("a.flv", "flv"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
    ],
)
def test_a_clip_that_has_lost_its_end_is_searched_and_named(tmp_path, file_metadata, caplog, name, codec):
    frames = [np.roll(CAT, 7 * index, 1) for index in range(250)]
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = miniatures.write_clip(tmp_path / "clips" / name, frames, codec=codec, options=options, rate=25)
    fraction = 0.82 if name in ("a.avi", "a.wmv") else 0.94  # these two end in an index
    open_gallery(path.parent, file_metadata)
    assert not caplog.messages
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    for _ in range(2):
        assert list(open_gallery(path.parent, file_metadata).files) == [name]
    assert caplog.text.count(f"{name} is truncated") == 2


@pytest.mark.parametrize(
    ("name", "codec", "shape"), [("a.ogv", "libvpx", (40, 64, 64, 3)), ("a.dv", "dvvideo", (20, 576, 720, 3))]
)
@pytest.mark.parametrize("lost_byte_count", [1, 5000])
def test_a_clip_with_no_duration_in_its_header_is_named_if_truncated(
    tmp_path, file_metadata, name, codec, shape, lost_byte_count
):
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    path = miniatures.write_clip(tmp_path / name, frames, codec=codec, rate=25)
    assert not file_metadata.find_truncated([make_item(path)])
    path.write_bytes(path.read_bytes()[:-lost_byte_count])
    assert file_metadata.find_truncated([make_item(path)]) == [name]


@pytest.mark.parametrize("suffix", ["gif", "png", "tif"])
@pytest.mark.parametrize("fraction", [0.6, 0.9])
def test_lost_frames_and_pages_are_named(tmp_path, file_metadata, suffix, fraction):
    path = write_animation(tmp_path / f"a.{suffix}", [COFFEE, CAT, ROCKET])
    assert not file_metadata.find_truncated([make_item(path)])
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert file_metadata.find_truncated([make_item(path)]) == [path.name]
    assert len(file_metadata.split_into_parts([make_item(path)])) == (2 if fraction == 0.9 else 1)
