import hashlib
import io
import zipfile

import pytest

from stt_lib.datasets.benchmarks import manifests
from stt_lib.datasets.benchmarks.fetch import fetch_source
from stt_lib.datasets.benchmarks.manifests import Source
from stt_lib.errors import DataError
from tests.servers import run_http_server

CONTENT = bytes(range(256)) * 1000


def make_source(address, **fields):
    return Source(path="a/b.json", url=f"{address}/b", sha256=hashlib.sha256(CONTENT).hexdigest(), **fields)


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_resumes(tmp_path, ranges):
    requested_ranges = []

    def handle_request(request):
        requested_ranges.append(request.headers["Range"])
        if len(requested_ranges) == 1:
            return 200, {"Content-Length": len(CONTENT)}, CONTENT[:100_000]
        return (206, {}, CONTENT[100_000:]) if ranges else (200, {}, CONTENT)

    with run_http_server(handle_request) as address:
        with pytest.raises(DataError, match="again to resume"):
            fetch_source(make_source(address), tmp_path)
        assert not (tmp_path / "a" / "b.json").exists()
        fetch_source(make_source(address), tmp_path)
        fetch_source(make_source(address), tmp_path)
    assert (tmp_path / "a" / "b.json").read_bytes() == CONTENT and requested_ranges == [None, "bytes=100000-"]


def test_a_wrong_file_is_discarded_and_the_users_file_is_backed_up(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "b.json").write_text("mine")
    responses = [(200, {}, b"wrong"), (404, {}, b""), (200, {}, CONTENT)]
    with run_http_server(lambda _: responses.pop(0)) as address:
        for message in ("checksum", "404"):
            with pytest.raises(DataError, match=message):
                fetch_source(make_source(address), tmp_path)
            assert (tmp_path / "a" / "b.json").read_text() == "mine"
        fetch_source(make_source(address), tmp_path)
    assert (tmp_path / "a" / "b.json.old").read_text() == "mine"


def test_an_archive_is_fetched_only_when_needed_and_replaces_nothing(stt, root, monkeypatch):
    deleted, changed = (root / "coco" / "val2017" / f"{number:012d}.jpg" for number in (5, 6))
    official, buffer = deleted.read_bytes(), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in (deleted, changed):
            archive.writestr(f"val2017/{path.name}", official)
    responses = [buffer.getvalue().replace(b"JFIF", b"ROT!"), buffer.getvalue()]
    with run_http_server(lambda _: (200, {}, responses.pop(0))) as address:
        zipped = Source(path="coco/val2017", url=address, unpack_to="coco")
        monkeypatch.setattr(manifests.Manifest, "list_sources", lambda *_: [zipped])
        command = ("data", "fetch", "genecis/object", "--data-root", root)
        assert stt(*command).code == 0 and len(responses) == 2
        deleted.unlink()
        user_bytes = changed.read_bytes()
        assert "damaged" in stt(*command).err and not deleted.exists()
        assert stt(*command).code == 0
    assert (
        deleted.read_bytes() == changed.read_bytes() == official
        and changed.with_suffix(".jpg.old").read_bytes() == user_bytes
    )


def test_a_truncated_annotation_file_with_no_known_checksum_is_fetched_again(tmp_path):
    (tmp_path / "a.json").write_text("[1, ")
    with run_http_server(lambda _: (200, {}, b"[1, 2]")) as address:
        fetch_source(Source(path="a.json", url=address), tmp_path)
    assert (tmp_path / "a.json").read_text() == "[1, 2]"


def test_the_command_fetches_what_is_open_and_prints_the_rest(stt, tmp_path, monkeypatch):
    with run_http_server(lambda _: (200, {}, CONTENT)) as address:
        monkeypatch.setattr(manifests.Manifest, "list_sources", lambda *_: [make_source(address)])
        result = stt("data", "fetch", "cirr/val", "--data-root", tmp_path)
    assert result.code == 0 and "NLVR2" in result.out and (tmp_path / "a" / "b.json").read_bytes() == CONTENT


def test_check_reports_each_missing_or_corrupt_file(stt, root):
    (root / "CIRR" / "dev" / "dev-3-0-img0.png").unlink()
    (root / "CIRR" / "dev" / "dev-4-0-img0.png").write_bytes(b"")
    result = stt("data", "check", "cirr/val", "--data-root", root)
    assert result.code == 1
    for part in (
        "Missing: 1 of 54",
        "dev-3-0-img0.png",
        "Corrupt: 1 of 54",
        "dev-4-0",
        "has 4,181",
        "cap.rc2.val.json has",
    ):
        assert part in result.out
    assert "Missing: " in stt("data", "check", "circo/val", "--data-root", root / "none").out
    assert stt("data", "check", "sample").code == 0
