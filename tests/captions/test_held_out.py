"""caption-t5 is never scored on images that it was tuned on."""

import json
import shutil

import pytest

from stt_lib import load_benchmark
from stt_lib.captions import t5_tuning
from tests.miniatures import write_image

CAPTION_LISTS = [[f"A {word} is here.", f"There is a {word}."] for word in ("cat", "dog", "bus", "kite", "boat", "cow")]


@pytest.fixture
def evaluate_default(stt, flags, tmp_path):
    """Evaluates the default encoder on a Karpathy split whose test images are the first two."""
    records = []
    for number, captions in enumerate(CAPTION_LISTS):
        write_image(tmp_path / "coco" / "val2014" / f"{number}.jpg")
        location = {"cocoid": number, "filepath": "val2014", "filename": f"{number}.jpg"}
        sentences = [{"raw": caption.lower().rstrip(".")} for caption in reversed(captions)]
        records.append(location | {"split": "test" if number < 2 else "train", "sentences": sentences})
    (tmp_path / "coco" / "annotations").mkdir()
    (tmp_path / "coco" / "annotations" / "dataset_coco.json").write_text(json.dumps({"images": records}))
    command = ["evaluate", "coco-captions/karpathy", "--data-root", tmp_path, "--method", "caption-t5", *flags]
    return lambda: stt(*command, "--out", tmp_path / "out")


@pytest.mark.parametrize("has_fingerprints", [True, False], ids=["with fingerprints", "without"])
def test_an_encoder_is_scored_only_on_images_that_it_has_not_seen(evaluate_default, model, tmp_path, has_fingerprints):
    def tune(caption_lists):
        t5_tuning.make_default_t5(
            directory := t5_tuning.train_t5(caption_lists, t5_tuning.Recipe(base=model("T5")), "cpu")
        )
        if not has_fingerprints:
            shutil.rmtree(directory / ".tuning")

    tune(CAPTION_LISTS[1:])
    refused = evaluate_default()
    assert refused.code == 1 and "stt run tune_t5 -p benchmark coco-captions/karpathy" in refused.err
    assert ("tuned on 1 of the gallery's images" in refused.err) == has_fingerprints
    tune(load_benchmark("coco-captions/karpathy", data_root=tmp_path).outside)
    assert evaluate_default().code == 0
