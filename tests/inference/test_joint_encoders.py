"""Encoders that embed the reference and the text together, from Python, a file, a .npz file and a checkpoint."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from stt_lib import Benchmark, Data, Index, Item, Models, Query, SttError, Study, configure, evaluate, search

SOURCE = """
import numpy as np

class AddsColour:
    name = "adds-colour"

    def __init__(self):
        self.pair_count = 0

    def embed_images(self, images):
        return np.array([np.asarray(image).mean((0, 1)) / 255 for image in images])

    def embed_queries(self, images, texts):
        self.pair_count += len(texts)
        return self.embed_images(images) + [[name in text for name in ("red", "green", "blue")] for text in texts]

instance, number = AddsColour(), 3
"""


@pytest.fixture
def encoder():
    exec(SOURCE, namespace := {})
    return namespace["instance"]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "swatches").mkdir()
    for colour in ("red", "lime", "blue", "yellow", "cyan", "magenta"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / "swatches" / f"{colour}.png")
    (tmp_path / "encoder.py").write_text(SOURCE)
    rows = "red.png,add green,yellow.png\nred.png,add blue,magenta.png\nblue.png,add green,cyan.png\n"
    (path := tmp_path / "swatches" / "queries.csv").write_text("reference,text,targets\n" + rows)
    return path


def test_joint_ranks_by_the_pair_and_embeds_each_pair_once(table, encoder):
    for _ in range(2):
        run = evaluate(table, "joint", encoder=encoder)
        assert run.metrics["R@1"] == 100 and encoder.pair_count == 3
    assert run.rankings[0].scores[0] == pytest.approx(1, abs=1e-3)
    assert run.record["checkpoints"]["encoder"]["model"] == "adds-colour"


def test_a_changed_reference_is_embedded_again(table, encoder):
    reference = table.parent.parent / "reference.png"
    for colour, expected in (("#fe0000", "yellow"), ("#0000fe", "cyan")):
        Image.new("RGB", (40, 30), colour).save(reference)
        assert search(table.parent, "add green", reference, encoder=encoder)[0].path.stem == expected


@pytest.mark.parametrize("name", ["AddsColour", "instance"])
def test_a_file_names_an_encoder_in_the_command_line_and_in_a_study(table, stt, tmp_path, name):
    setting = f"{tmp_path}/encoder.py:{name}"
    result = stt("evaluate", table, "--method", "joint", "--set", f"encoder={setting}", "--out", tmp_path / "run")
    assert result.code == 0 and json.loads((tmp_path / "run/metrics.json").read_text())["R@1"] == 100
    assert Study(table, settings=f"{{encoder: '{setting}'}}").run("joint").metrics["R@1"] == 100


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("encoder.py:other", "has no object 'other'. It has: AddsColour"),
        ("encoder.py:number", "is not an encoder"),
        ("absent.py:instance", "Cannot read"),
    ],
)
def test_a_bad_file_reference_is_a_clear_error(table, tmp_path, setting, message):
    with pytest.raises(SttError, match=message):
        evaluate(table, "joint", encoder=f"{tmp_path}/{setting}")


def test_a_missing_function_is_named(table, encoder, settings):
    with pytest.raises(SttError, match="has no embed_texts"):
        evaluate(table, "slerp", encoder=encoder)
    with pytest.raises(SttError, match="has no embed_queries"):
        evaluate(table, "joint", settings)
    encoder.embed_queries = lambda images, texts: np.ones((1, 3))
    with pytest.raises(SttError, match=r"embed_queries .* must be \[3, d\]"):
        evaluate(table, "joint", encoder=encoder)


def test_a_vector_file_holds_one_vector_for_each_query(tmp_path):
    ids, path = ["a.jpg", "b.jpg", "c.jpg"], tmp_path / "vectors.npz"
    np.savez(path, ids=ids, pictures=np.eye(3), queries=["2", "1"], query_vectors=[[0, 0, 1], [0, 5, 1]])
    gallery = [Item(name, Path(name)) for name in ids]
    queries = [Query(id=str(row), text="same text", reference=gallery[0], targets=ids[row]) for row in (1, 2)]
    assert evaluate(Benchmark(queries=queries, gallery=gallery), "joint", encoder=path).metrics["R@1"] == 100
    with pytest.raises(SttError, match="no vector for the queries '3'"):
        evaluate(Benchmark(queries=[replace(queries[0], id="3")], gallery=gallery), "joint", encoder=path)


@pytest.fixture(scope="module")
def multimodal_directory(model, tmp_path_factory):
    """A tiny random MLLM with mean pooling, saved by sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    directory = tmp_path_factory.mktemp("multimodal")
    SentenceTransformer(model("Qwen2VL"), prompts={"query": "find: "}).save(str(directory), create_model_card=False)
    return directory


def test_a_sentence_transformers_model_gives_the_vectors_of_its_library(multimodal_directory, items):
    from sentence_transformers import SentenceTransformer

    oracle, image = SentenceTransformer(str(multimodal_directory)), Image.open(items[0].path)
    models = Models(configure(encoder=multimodal_directory, precision="float32"))
    data = Data([Query(text="at night", reference=items[0])], Index(items[:1], models))
    options = {"convert_to_tensor": True, "normalize_embeddings": True}
    for actual, expected in (
        (data.joint_embeddings, oracle.encode_query([{"image": image, "text": "at night"}], **options)),
        (data.edits, oracle.encode_query(["at night"], **options)),
        (data.pictures, oracle.encode_document([image], **options)),
    ):
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_a_dry_run_gives_the_size_of_a_sentence_transformers_model(multimodal_directory, table, stt, tmp_path):
    options = ["--method", "joint", "--set", f"encoder={multimodal_directory}", "--out", tmp_path / "run"]
    result = stt("evaluate", table, *options, "--dry-run", "--json")
    assert result.code == 0, result.out
    [entry] = json.loads(result.out)["models"]
    assert entry["bytes"] == (multimodal_directory / "model.safetensors").stat().st_size


def test_remote_code_runs_only_if_the_user_asks(multimodal_directory, items, tmp_path):
    directory, marker = shutil.copytree(multimodal_directory, tmp_path / "with-code"), tmp_path / "ran"
    modules = json.loads((directory / "modules.json").read_text())
    module, _, name = modules[-1]["type"].rpartition(".")
    code = f"import pathlib\nfrom {module} import {name}\npathlib.Path({str(marker)!r}).touch()\n"
    (directory / "custom_pooling.py").write_text(code)
    (directory / "modules.json").write_text(
        json.dumps([*modules[:-1], modules[-1] | {"type": f"custom_pooling.{name}"}])
    )
    with pytest.raises(SttError, match="trust_remote_code=true"):
        Models(configure(encoder=directory)).features.embed_images(items[:1])
    assert not marker.exists()
    Models(configure(encoder=directory, trust_remote_code=True)).features.embed_images(items[:1])
    assert marker.exists()


def test_an_encoder_that_is_changed_and_renamed_embeds_the_gallery_again(table, encoder):
    reference = table.parent / "red.png"
    assert search(table.parent, "add green", reference, encoder=encoder)[0].path.stem == "yellow"
    embed_images = encoder.embed_images
    encoder.embed_images, encoder.name = lambda images: embed_images(images)[:, [0, 2, 1]], "swaps green and blue"
    assert search(table.parent, "add green", reference, encoder=encoder)[0].path.stem == "magenta"
