"""Every benchmark passes the same validation, with or without its image files."""

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from stt_lib import Benchmark, Item, Query, SttError, configure, evaluate, load_benchmark, score
from stt_lib.datasets.benchmarks.sample import SUBJECTS, get_sample_image
from stt_lib.errors import DataError
from tests.miniatures import write_image, write_photo_and_resized_copy

NAMES = [f"{index}.jpg" for index in range(8)]
GALLERY = [Item(name, name) for name in NAMES]


@pytest.fixture
def vector_settings(tmp_path):
    """Under these vectors, the text "x" ranks the images in the order of `NAMES`."""
    np.savez(tmp_path / "v.npz", ids=NAMES, pictures=np.eye(8), texts=["x"], text_vectors=[np.arange(8.0, 0, -1)])
    return configure(encoder=tmp_path / "v.npz")


def make_benchmark(target="1.jpg", gallery=GALLERY):
    return Benchmark(queries=[Query(text="x", reference=gallery[0], targets=[target])], gallery=gallery)


def test_the_reference_is_removed_without_image_files(vector_settings):
    assert evaluate(make_benchmark(), "text", vector_settings).metrics["R@1"] == 0
    run = evaluate(make_benchmark(), "text", vector_settings, reference="remove")
    assert run.metrics["R@1"] == 100 and run.benchmark.label == "own benchmark (reference removed)"


def test_the_gallery_limit_applies_without_image_files(vector_settings):
    benchmark = Benchmark(queries=[Query(text="x", targets=[name]) for name in NAMES], gallery=GALLERY)
    run = evaluate(benchmark, "text", vector_settings, gallery_limit=3)
    assert [len(ranking.ids) for ranking in run.rankings] == [3, 3, 3]


def test_a_misspelt_target_is_refused_without_image_files(vector_settings):
    with pytest.raises(SttError, match=r"1\.jgp \(a target that the gallery does not list"):
        evaluate(make_benchmark("1.jgp"), "text", vector_settings)


def test_duplicate_ids_are_refused_without_image_files(vector_settings):
    with pytest.raises(SttError, match="lists 7.jpg twice"):
        evaluate(make_benchmark(gallery=[*GALLERY, GALLERY[7]]), "text", vector_settings)


def test_files_are_required_only_if_their_pixels_are_read(vector_settings, tmp_path):
    gallery = [
        Item(NAMES[0], write_image(tmp_path / NAMES[0])),
        Item(NAMES[1], write_image(tmp_path / NAMES[1])),
        *GALLERY[2:],
    ]
    benchmark = make_benchmark(gallery=gallery)
    loaded = load_benchmark(benchmark, settings=vector_settings)
    assert len(loaded.gallery) == 8 and not loaded.caveats
    assert len(load_benchmark(benchmark, settings=vector_settings, missing="drop").gallery) == 2
    with pytest.raises(DataError, match="lacks 6 of its 8 images"):
        load_benchmark(benchmark)


def test_a_target_that_is_only_a_reference_is_refused(items):
    queries = [Query(text="x", reference=items[0], targets=items[1]), Query(text="y", targets=items[0])]
    with pytest.raises(DataError, match=r"0\.png \(a target that the gallery does not list"):
        load_benchmark(queries, gallery=items[1:])


def test_a_tables_gallery_may_not_give_two_files_one_id(items):
    with pytest.raises(SttError, match="lists 0.png twice"):
        load_benchmark([{"text": "x", "targets": "1.png"}], gallery=[*items, Item("0.png", items[2].path)])


def test_files_with_the_same_pixels_and_other_metadata_are_one_image(image_directory, settings):
    metadata = PngInfo()
    metadata.add_text("Comment", "exported")
    for name in ("0.png", "1.png"):
        Image.open(image_directory / name).save(image_directory / f"export of {name}", pnginfo=metadata)
    scores = {Image.open(image_directory / name).tobytes(): value for name, value in (("0.png", 2.0), ("1.png", 1.0))}

    def score_by_pixels(data):
        return np.array([[scores.get(Image.open(item.path).tobytes(), 0) for item in data.gallery]] * len(data.queries))

    rows = [{"reference": "0.png", "text": name, "targets": name} for name in ("1.png", "export of 1.png")]
    run = evaluate(rows, score_by_pixels, settings, gallery=image_directory)
    assert run.metrics["R@1"] == run.metrics["mAP@5"] == 100 and len(run.benchmark.gallery) == 8
    assert score(rows, run, gallery=image_directory)["R@1"] == 100


def test_a_resaved_copy_is_excluded_with_the_reference_unless_it_is_a_target(tmp_path):
    directory = tmp_path / "gallery"
    write_image(directory / "other.png")
    photo = write_photo_and_resized_copy(directory)
    photo.convert("L").save(directory / "grey.png")
    rows = [{"reference": "cat.png", "text": name, "targets": name} for name in ("other.png", "small.jpg")]
    queries = load_benchmark(rows, gallery=directory).queries
    assert [query.exclude for query in queries] == [("cat.png", "small.jpg"), ("cat.png",)]
    query = Query(text="x", reference=queries[0].reference, targets="other.png")
    assert load_benchmark([query], gallery=directory).queries[0].exclude == ()


def test_a_truncated_file_is_named(image_directory, caplog):
    frames = [Image.open(get_sample_image(subject, "colour").path).resize((96, 96)) for subject in SUBJECTS]
    frames[0].save(image_directory / "cut.gif", save_all=True, append_images=frames[1:], duration=1000)
    content = (image_directory / "cut.gif").read_bytes()
    (image_directory / "cut.gif").write_bytes(content[: len(content) // 2])
    load_benchmark([{"text": "x", "targets": "1.png"}], gallery=image_directory)
    assert "truncated" in caplog.text and "cut.gif" in caplog.text


def test_names_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("~a.png", "~b.png"):
        write_image(tmp_path / "~photos" / name)
    (tmp_path / "~queries.csv").write_text("reference,text,targets\n~a.png,x,~b.png\n")
    benchmark = load_benchmark("~queries.csv", gallery="~photos")
    assert (benchmark.queries[0].reference.id, benchmark.queries[0].targets) == ("~a.png", ("~b.png",))
    assert len(load_benchmark([Query(text="x", targets="~b.png")], gallery="~photos").gallery) == 2
    for name, message in (("~$open.xlsx", "Cannot read the table"), ("~absent/data", "no file or directory")):
        with pytest.raises(SttError, match=message):
            load_benchmark(name, gallery="~photos")
