"""A user's own method, and vectors computed elsewhere."""

import json
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from stt_lib import Benchmark, Item, Query, SttError, Study, configure, evaluate, load_benchmark, rerank
from stt_lib.inference.models import Models
from stt_lib.methods import ranking
from stt_lib.methods.registry import find_method

SOURCE = """
def product(data, weight=0.5):
    image, text = data.references @ data.pictures.T, data.edits @ data.pictures.T
    return (1 + image) ** (1 - weight) * (1 + text) ** weight
"""


def product(data, weight=0.5):
    image, text = data.references @ data.pictures.T, data.edits @ data.pictures.T
    return (1 + image) ** (1 - weight) * (1 + text) ** weight


def score_by_text(data):
    return (data.edits @ data.pictures.T).numpy()


def get_ranked_ids(run):
    return [ranking.ids for ranking in run.rankings]


@pytest.fixture
def benchmark(items):
    queries = [
        Query(id=text, text=text, reference=items[n], exclude=(items[n].id,), targets=(items[7].id,))
        for n, text in enumerate(["red", "a dog", "at night"])
    ]
    queries[2] = replace(queries[2], candidates=tuple(item.id for item in items[3:]))
    return Benchmark(name="mine", queries=tuple(queries), gallery=tuple(items))


def test_a_function_ranks_as_the_built_in_of_its_formula_in_any_blocks(benchmark, settings, monkeypatch):
    expected = get_ranked_ids(evaluate(benchmark, "text", settings))
    assert get_ranked_ids(evaluate(benchmark, score_by_text, settings)) == expected
    monkeypatch.setattr(ranking, "_CUSTOM_PAIRS_PER_BLOCK", 1)
    assert get_ranked_ids(evaluate(benchmark, product, settings, weight=1)) == expected
    assert get_ranked_ids(evaluate(benchmark, partial(product, weight=0), settings)) == get_ranked_ids(
        evaluate(benchmark, "image", settings)
    )


def test_data_has_unit_vectors_and_computes_only_what_is_read(benchmark, settings):
    run = evaluate(benchmark, score_by_text, settings)
    assert run.record["counts"]["views embedded"] == 8 and not run.captions and "mllm" not in run.record["checkpoints"]

    def read_everything(data):
        q, d = data.edits.shape
        shapes = {"references": (q,), "captions": (q, 3), "pictures": (8,), "views": (8, 4), "regions": (8, 49)}
        for name, shape in shapes.items():
            assert getattr(data, name).shape == (*shape, d)
            torch.testing.assert_close(getattr(data, name).norm(dim=-1), torch.ones(shape), atol=1e-3, rtol=0)
        return torch.zeros(len(data.queries), len(data.gallery), dtype=torch.int32)

    assert evaluate(benchmark, read_everything, settings).metrics["R@1"] == 0, "a tie never favours the target"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda data: score_by_text(data).T, r"shape \[8, 3\].*\[3, 8\]"),
        (lambda data: score_by_text(data) * np.nan, "NaN .* query red and 0.png"),
        (lambda data: None, "returned NoneType"),
        (lambda data: data.picture, r"test_custom_methods.py, line \d+: AttributeError"),
        (lambda data, weight: 0, "weight .* has no default"),
        (lambda: 0, "is not a method"),
    ],
)
def test_an_invalid_function_is_a_clear_error(benchmark, settings, function, message):
    with pytest.raises(SttError, match=message):
        evaluate(benchmark, function, settings)


def test_arguments_are_set_from_text_and_recorded_with_the_source(benchmark, settings, tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    spec = f"{tmp_path}/mine.py:product"
    run = evaluate(benchmark, spec, settings, WEIGHT="0.8")
    run.save(tmp_path / "run")
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["method"], record["parameters"]) == ("product", {"weight": 0.8})
    assert get_ranked_ids(run) == get_ranked_ids(evaluate(benchmark, product, settings, weight=0.8))
    (tmp_path / "mine.py").write_text(SOURCE.replace("1 +", "2 +"))
    assert len({record["source"], find_method(spec).source_hash, find_method(score_by_text).source_hash}) == 3
    for bad, message in ({"wieght": 1}, "arguments of product are: weight"), ({"weight": "x"}, "Bad parameter weight"):
        with pytest.raises(SttError, match=message):
            evaluate(benchmark, spec, settings, **bad)
    with pytest.raises(SttError, match="no function 'other'. It has: product"):
        find_method(f"{tmp_path}/mine.py:other")


def test_an_argument_named_like_a_setting(benchmark, settings):
    def score_fused(data, k=60, alpha=0.1):
        return score_by_text(data)

    assert evaluate(benchmark, score_fused, settings).record["parameters"] == {"k": 60, "alpha": 0.1}
    record = evaluate(benchmark, score_fused, settings.but(alpha=0.2), k=500).record
    assert record["parameters"] == {"k": 500, "alpha": 0.2} and record["settings"]["k"] == 3


def test_a_parameter_of_another_method_is_refused(benchmark, settings):
    for method in ("slerp", rerank("text", "slerp")):
        with pytest.raises(SttError, match="has no parameter alpha"):
            evaluate(benchmark, method, settings, ALPHA=0.1)
    assert evaluate(benchmark, "slerp", settings.but(alpha=0.1)).record["parameters"] == {"slerp": 0.8}


def test_rerank_orders_the_best_few_and_leaves_the_rest(benchmark, settings):
    first, second = (get_ranked_ids(evaluate(benchmark, method, settings)) for method in ("image", score_by_text))
    expected = [(*sorted(a[:3], key=b.index), *a[3:]) for a, b in zip(first, second, strict=True)]
    assert expected != first
    for stage in (score_by_text, "text"):
        assert get_ranked_ids(evaluate(benchmark, rerank("image", stage, top=3), settings)) == expected
    assert get_ranked_ids(evaluate(benchmark, rerank("image", product), settings, top=3, weight=1)) == expected
    assert get_ranked_ids(evaluate(benchmark, rerank("image", lambda data: np.ones((1, 3)), top=3), settings)) == first
    with pytest.raises(SttError, match="top=0"):
        rerank("image", product, top=0)


def test_a_study_sweeps_and_compares_them(tiny_settings, tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    methods = f"text,{tmp_path}/mine.py:product"
    study = Study(limit=4, settings=tiny_settings | {"weight": 1}, methods=methods)
    values = study.compare(methods).set_index(["system", "query"])["R@5"]
    assert values["product"].equals(values["text"])
    swept = study.sweep(rerank("stt", product), weight="[0, 1]", alpha=[0.2], top=[2, 30])
    assert set(map(tuple, swept[["weight", "alpha", "top"]].values)) == {(w, 0.2, t) for w in (0, 1) for t in (2, 30)}
    assert swept.query("weight == 1 and top == 30")["R@5"].tolist() == values["text"].tolist()
    with pytest.raises(SttError, match="Two methods are called <lambda>"):
        study.compare([lambda data: 0, lambda data: 1])


def test_vectors_computed_elsewhere_stand_in_for_an_encoder(tmp_path):
    images, texts = (np.random.default_rng(seed).normal(size=(9, 6)) for seed in (0, 1))
    names = [f"{index}.jpg" for index in range(9)]
    np.savez(tmp_path / "v.npz", ids=names[::-1], pictures=images[::-1], texts=list("abcdefghi"), text_vectors=texts)
    gallery = tuple(Item(name, Path(name)) for name in names)
    query = Query(text="c", reference=gallery[0], targets=("1.jpg",))
    benchmark, settings = Benchmark(name="v", queries=(query,), gallery=gallery), configure(encoder=tmp_path / "v.npz")
    unit = images / np.linalg.norm(images, axis=1, keepdims=True)
    for method in ("text", score_by_text):
        run = evaluate(benchmark, method, settings)
        assert list(get_ranked_ids(run)[0]) == [names[index] for index in np.argsort(-unit @ texts[2])]
    assert run.record["checkpoints"]["encoder"]["model"] == "v.npz"
    with pytest.raises(SttError, match="no vector for the texts 'z'"):
        evaluate(replace(benchmark, queries=(replace(query, text="z"),)), "text", settings)
    with pytest.raises(SttError, match="1 of the 10 views"):
        evaluate(benchmark, lambda data: data.views, settings)
    np.savez(tmp_path / "pickled.npz", ids=np.array([{}]), pictures=images)
    with pytest.raises(SttError, match="Cannot read the vectors"):
        evaluate(benchmark, "text", configure(encoder=tmp_path / "pickled.npz"))


def test_a_vector_is_never_given_to_a_namesake_in_another_directory(tmp_path):
    np.savez(tmp_path / "v.npz", ids=["A.JPG", "007.jpg"], pictures=np.eye(2), texts=["x"], text_vectors=[[0, 1]])
    gallery, models = [Item("a.jpg", "a.jpg"), Item("7", "007.jpg")], Models(configure(encoder=tmp_path / "v.npz"))
    assert models.features.embed_images(gallery).tolist() == [[1, 0], [0, 1]]
    for name in ("2019/A.JPG", "/elsewhere/A.JPG"):
        with pytest.raises(SttError, match=f"no vector for the images '{name}'"):
            models.features.embed_images([Item(name, name)])


def test_a_vector_of_zeros_is_refused(tmp_path):
    np.savez(tmp_path / "v.npz", ids=["a.jpg", "b.jpg"], pictures=[[1, 0], [0, 0]])
    with pytest.raises(SttError, match="'b.jpg' is all zeros"):
        Models(configure(encoder=tmp_path / "v.npz")).features.embed_images([Item("a.jpg", "a.jpg")])


@pytest.mark.parametrize("text", ["no", "On", "12:30", "007", "2024-01-02", "a: b", "#1", "~", "- a", "1_000", ""])
def test_text_stays_text(text):
    def take_text(data, word=None, hinted: str | None = None):
        return 0

    assert find_method(take_text).bind({"word": text, "hinted": "3"}).bound_arguments == {"word": text, "hinted": "3"}


def test_plain_values_are_still_read():
    def take_values(data, a=None, b=None, c=None, d=None, flag=True):
        return 0

    arguments = {"a": "3", "b": "-0.5", "c": "[1, no]", "d": "None", "flag": "no"}
    assert find_method(take_values).bind(arguments).bound_arguments == {
        "a": 3,
        "b": -0.5,
        "c": [1, "no"],
        "d": None,
        "flag": False,
    }


def test_a_function_cannot_corrupt_a_later_block_or_point(tiny_settings, monkeypatch):
    def negate_inputs(data, point=0):
        scores = data.edits @ data.pictures.T
        for name in ("pictures", "views", "regions", "references", "edits", "typical"):
            getattr(data, name).numpy()[:] *= -1
        return scores

    monkeypatch.setattr(ranking, "_CUSTOM_PAIRS_PER_BLOCK", 1)
    study = Study(limit=4, settings=tiny_settings)
    expected = study.values("text")["MRR@10"].tolist()
    swept = study.sweep(negate_inputs, point=[0, 1])
    assert [group["MRR@10"].tolist() for _, group in swept.groupby("point")] == [expected] * 2


@pytest.mark.parametrize("late", [False, True])
def test_each_method_file_gets_its_own_helpers(benchmark, settings, tmp_path, late):
    head, body = ("", "    import helpers\n") if late else ("import helpers\n", "")
    for directory, source in (("one", "references"), ("two", "edits")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "helpers.py").write_text(f"def get_query(data):\n    return data.{source}\n")
        code = f"{head}def mine(data):\n{body}    return helpers.get_query(data) @ data.pictures.T\n"
        (tmp_path / directory / "mine.py").write_text(code)
    runs = [
        evaluate(benchmark, f"{tmp_path}/{directory}/mine.py:mine", settings) for directory in ("one", "two", "one")
    ]
    assert list(map(get_ranked_ids, runs)) == [
        get_ranked_ids(evaluate(benchmark, name, settings)) for name in ("image", "text", "image")
    ]
    assert runs[0].record["source"] == runs[2].record["source"] != runs[1].record["source"]
    assert "helpers" not in sys.modules


def test_the_hash_follows_helpers_globals_closures_and_weights():
    def hash_code(code, **names):
        exec(code, names)
        return find_method(names["mine"]).source_hash

    code = "def helper(x): return x * SCALE\ndef mine(data): return helper(data.edits) @ data.pictures.T"
    closure = "def make(w):\n    return lambda data: w * data.edits @ data.pictures.T\nmine = make(SCALE)"
    module = "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, data): pass\nmine = Net(2, 2)"
    weighted = "def mine(data): return net(data.edits)"
    network, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    different = [
        *(hash_code(code, SCALE=scale) for scale in (1, 2, np.ones(2), np.zeros(2), {"a": 1})),
        hash_code(code.replace("x *", "x +"), SCALE=1),
        *(hash_code(closure, SCALE=scale) for scale in (1, 2)),
        *(hash_code(weighted, net=net) for net in (network, other)),
        *(hash_code(module, __name__="notebook") for _ in range(2)),
        *(find_method(partial(product, weight=weight)).source_hash for weight in (0, 1)),
    ]
    assert len(set(different)) == len(different)
    assert (
        hash_code(code, SCALE=1, UNUSED=5) == different[0]
        and hash_code(weighted, net=deepcopy(network)) == different[8]
    )


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_rerank_respects_scores_of_any_size_and_puts_minus_infinity_last(benchmark, settings, scale):
    first = get_ranked_ids(evaluate(benchmark, "image", settings))
    second = rerank("image", lambda data: scale * np.array([[-np.inf, 1, 1, 2]]), top=4)
    assert get_ranked_ids(evaluate(benchmark, second, settings)) == [(a[3], a[1], a[2], *a[4:], a[0]) for a in first]


def test_rerank_follows_a_first_stage_with_minus_infinity(benchmark, settings):
    def first(data):
        return np.tile([5, 4, 3, 2, 1, 0, -np.inf, -np.inf], (len(data.queries), 1))

    run = evaluate(benchmark, rerank(first, lambda data: np.array([[0, 1]]), top=2), settings)
    expected = tuple(f"{index}.png" for index in (2, 1, 3, 4, 5))
    assert get_ranked_ids(run)[0] == expected, "an item that scores minus infinity is not listed"


def test_a_studys_toolkit_follows_the_protocol(tiny_settings, root):
    with Study("cirr/val", data_root=root, settings=tiny_settings).toolkit() as models:
        assert models.settings.slerp == load_benchmark("cirr/val", data_root=root).defaults["slerp"] == 0.9


LARGE_RUN_SCRIPT = """
import re, numpy as np, psutil, stt_lib
from stt_lib import Benchmark, Item, Query, evaluate

random, names, texts = np.random.default_rng(0), [f"{i}.jpg" for i in range(100_000)], list(map(str, range(800)))
pictures = random.standard_normal((100_000, 768), np.float32)
pictures[800:1600] = pictures[:800]
np.savez("vectors.npz", ids=names, pictures=pictures, texts=texts, text_vectors=pictures[:800])
del pictures
items = [Item(name, name) for name in names]
queries = [Query(text=texts[i], reference=items[i], targets=names[800 + i], exclude=names[i]) for i in range(800)]

def product(data, weight=0.5):
    image, text = data.references @ data.pictures.T, data.edits @ data.pictures.T
    return image.clamp_min(0) ** (1 - weight) * text.clamp_min(0) ** weight

before = psutil.Process().memory_info().rss + 4 * 768 * 100_000
run = evaluate(Benchmark(queries=queries, gallery=items), product, encoder="vectors.npz")
peak = re.search(r"VmHWM:(.*) kB", open("/proc/self/status").read())[1]  # ru_maxrss would count the parent's too
print(run.metrics["R@1"], 1024 * int(peak) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_a_function_ranks_100_000_images_for_800_queries_in_2_gb_above_the_embeddings(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", LARGE_RUN_SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    recall, extra_bytes = map(float, process.stdout.split())
    print(f"{extra_bytes / 1e9:.2f} GB")
    assert recall == 100 and extra_bytes < 2e9
