from dataclasses import replace

import pytest

from stt_lib import Models, SttError, evaluate, load_benchmark
from stt_lib.inference.generation import Generator
from video_checks import direction_record, judge_record, narration_record, time_judging


@pytest.fixture
def weizmann(root):
    return load_benchmark("weizmann", data_root=root)


@pytest.mark.parametrize(
    ("judge", "expected"),
    [(lambda a, b: [0.1, 0.9, 0, 0], [50, 0, 0]), (lambda a, b: [a > b, a < b, 0, 0], [100, 50, 100])],
    ids=["always the second", "an oracle"],
)
def test_the_record_of_a_judge(settings, weizmann, monkeypatch, judge, expected):
    def choose(self, name, options, first, second, **fields):
        return [judge(a.id, b.id) for a, b in zip(first, second, strict=True)]

    monkeypatch.setattr(Generator, "choose", choose)
    benchmark = replace(weizmann, queries=tuple(query for query in weizmann.queries if query.targets == ("p1_jack",)))
    values = judge_record(evaluate(benchmark, "image", settings), Models(settings.but(pool=3)))
    assert values[["right", "prefers the first position", "orders agree"]].mean().tolist() == expected


def test_judging_is_timed_on_work_that_is_really_done(settings, weizmann):
    run = evaluate(weizmann, "image", settings)
    for _ in range(2):  # the second call must not read the first one's answers
        timings = time_judging(run, Models(settings), pool=3, plain_pairs=2)
    assert timings["pairs timed"].tolist() == [2, 6] and (timings["seconds a pair"] > 0).all()


def test_the_narration_record_agrees_with_the_baselines(settings, weizmann):
    values = narration_record(weizmann, Models(settings), pool=2)
    for name, method in {"the reference": "image", "the text": "text"}.items():
        assert (
            values[f"{name} finds the target"].tolist() == evaluate(weizmann, method, settings).values["R@2"].tolist()
        )
    assert narration_record(weizmann, Models(settings), pool=4)["the reference's narration finds the reference"].all()


def test_only_a_video_encoder_tells_forward_from_backward(settings, model, clips):
    def measure(encoder, *texts):
        return direction_record(clips[0].path.parent, {"[0-3].*": texts}, Models(settings.but(encoder=model(encoder))))

    assert measure("Siglip", "up", "down")["right"].tolist() == [50] * 4
    values, swapped = measure("XCLIP", "up", "down"), measure("XCLIP", "down", "up")
    assert set(values["right"]) <= {0, 100} and (values["right"] + swapped["right"] == 100).all()
    assert values["cosine"].max() < 1
    with pytest.raises(SttError, match="directions"):
        measure("Siglip", "up")
