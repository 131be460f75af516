import os
from types import SimpleNamespace

import pytest

from stt_lib.errors import DataError
from stt_lib.media.directories import scan_directory
from tests.miniatures import write_image


def test_nested_hidden_and_linked_directories(tmp_path):
    root = tmp_path / "home"
    expected = ["007.jpg", "a b/IMG 1.JPG", "a b/deep/er/c.png", "folder.jpg/d.WebP", "写真/кот é.png"]
    for name in [*expected, ".hidden.jpg", "._007.jpg", ".thumbnails/t.png", "__MACOSX/m.jpg", "@eaDir/s.jpg"]:
        write_image(root / name)
    for name in ("007.jpg.xmp", "IMG_1.AAE", "Thumbs.db", "notes.txt"):
        (root / name).write_text("x")
    write_image(tmp_path / "elsewhere" / "e.png")
    (root / "a b" / "loop").symlink_to(root)
    (root / "alias").symlink_to(root / "写真")
    (root / "up").symlink_to(tmp_path)
    (root / "self").symlink_to(root / "self")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    assert [item.id for item in scan_directory(root)] == sorted([*expected, "linked/e.png"])


def test_an_absent_and_an_empty_directory(tmp_path):
    with pytest.raises(DataError, match="no directory"):
        scan_directory(tmp_path / "absent")
    with pytest.raises(DataError, match="no images"):
        scan_directory(tmp_path)


KEPT = """\
Photos Library.photoslibrary/originals/A/1.jpg|Old.photolibrary/Masters/2019/2.jpg|iPhoto Library/Originals/3.jpg
Work.aplibrary/Masters/4.jpg|C1.cocatalog/Originals/5.jpg|Lightroom Library.lrlibrary/9f/originals/2024/6.jpg
resources/derivatives/7.jpg|thumbs/8.jpg|snapshots/9.jpg|@home/10.jpg|#1 fan/11.jpg|immich/library/12.jpg"""
IGNORED = """Photos Library.photoslibrary/resources/derivatives/A|Photos Library.photoslibrary/scopes/cloudsharing
Old.photolibrary/Thumbnails|iPhoto Library/Data|iPhoto Library/Modified|Work.aplibrary/Previews|C1.cocatalog/Cache
Lightroom Library.lrlibrary/9f/previews|Catalog Previews.lrdata/0|Catalog Smart Previews.lrdata|shoot/CaptureOne/Cache
#recycle|#Recycle|#snapshot/GMT-1|@Recycle|@Recently-Snapshot/GMT+01|a/.@__thumb|a/@__thumb|Recycle Bin - Volume_1
~snapshot|trashbox
Network Recycle Bin 1|$Recycle.Bin/S-1|@GMT-2024.01.01-00.00.00|immich/thumbs/a|storage/cache|M4ROOT/THMBNL"""


def test_only_the_originals_of_libraries_and_no_bins_or_snapshots(tmp_path):
    kept, ignored = (names.replace("\n", "|").split("|") for names in (KEPT, IGNORED))
    markers = ["immich/thumbs/.immich", "immich/library/.immich", "storage/.ppstorage"]
    for name in [*kept, *markers, *(f"{directory}/x.jpg" for directory in ignored)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [item.id for item in scan_directory(tmp_path)] == sorted(kept)
    assert [item.id for item in scan_directory(tmp_path / "Photos Library.photoslibrary")] == ["originals/A/1.jpg"]
    assert [item.id for item in scan_directory(tmp_path / "#recycle")] == ["x.jpg"]  # it was given explicitly


def test_what_is_left_out_is_counted_by_type_in_one_line(tmp_path, caplog):
    for name in "a.jpg b.CR3 c.nef d.jxl 1.psd 2.PSD 3.pdf 4.MTS README .hidden".split():
        (tmp_path / name).touch()
    with caplog.at_level("INFO", "stt_lib"):
        assert [item.id for item in scan_directory(tmp_path)] == ["a.jpg", "b.CR3", "c.nef", "d.jxl"]
    [line] = caplog.messages
    assert "2 .psd, 1 .pdf, 1 .mts, 1 with no suffix" in line and "media=both" in line
    (tmp_path / "4.MTS").unlink()
    with pytest.raises(DataError, match="no clips .* 2 .psd"):
        scan_directory(tmp_path, "clips")


def test_cloud_placeholders_are_counted_and_named(tmp_path, caplog):
    names = ["a.jpg", ".a.jpg.icloud", ".b.HEIC.icloud", "2024/c.jpg.nextcloud", ".d.mov.icloud", ".notes.pdf.icloud"]
    (tmp_path / "2024").mkdir()
    for name in names:
        (tmp_path / name).touch()
    assert [item.id for item in scan_directory(tmp_path)] == ["a.jpg"]
    [message] = caplog.messages
    assert message.startswith("2 files are not on this disk") and message.endswith(": 2024/c.jpg, b.HEIC.")


def test_an_offline_file_is_named_and_not_downloaded(tmp_path, caplog, monkeypatch):
    """macOS marks such a file with SF_DATALESS, which no other system can set."""

    class OfflineEntry:
        name, path = "b.jpg", str(tmp_path / "b.jpg")

        def stat(self):
            return SimpleNamespace(st_flags=0x40000000, st_file_attributes=0x400000)

        def is_dir(self, follow_symlinks=True):
            return False

        is_symlink = is_dir

    entries = [*os.scandir(write_image(tmp_path / "a.jpg").parent), OfflineEntry()]
    monkeypatch.setattr(os, "scandir", lambda path: entries)
    items = scan_directory(tmp_path)
    monkeypatch.undo()
    assert [item.id for item in items] == ["a.jpg"] and "1 file is not on this disk" in caplog.text


def test_a_link_to_an_unplugged_drive_is_named(tmp_path, caplog):
    write_image(tmp_path / "a.jpg")
    (tmp_path / "Archive 2019").symlink_to(tmp_path / "drive" / "photos")
    scan_directory(tmp_path)
    [message] = caplog.messages
    assert "Archive 2019" in message and str(tmp_path / "drive" / "photos") in message
