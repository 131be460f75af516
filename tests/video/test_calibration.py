"""The judge's calibration, with a rule in place of the model."""

import numpy as np
import pytest
from scipy.special import expit

from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.methods.data import Data
from stt_lib.methods.ranking import retrieve
from stt_lib.models.mllms.base import Choice, PromptImage
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.types import Query
from stt_lib.video.calibration import UNCHANGED_TEXT, calibrate_judge


def install_judge(monkeypatch, get_logit, position_bias=0.0):
    """Replace the MLLM, and return the list of the prompts that it gets outside the calibration.

    `get_logit(reference_id, clip_id)` scores a clip. `reference_id` is None outside the calibration.
    """
    tournament_prompts = []

    def choose(self, prompts, options, *_):
        for index, prompt in enumerate(prompts):
            reference_id, *clip_ids = (part.item.id for part in prompt if isinstance(part, PromptImage))
            if UNCHANGED_TEXT not in "".join(part for part in prompt if isinstance(part, str)):
                tournament_prompts.append(prompt)
                reference_id = None
            first, second = [*(get_logit(reference_id, clip_id) for clip_id in clip_ids), 0][:2]
            probability = float(expit(first - second + position_bias))
            yield [Choice(index, [probability, 1 - probability, 0, 0][: len(options)])]

    monkeypatch.setattr(LocalMllm, "choose", choose)
    return tournament_prompts


def get_accurate_logit(reference_id, clip_id):
    """It recognizes the reference, and in a tournament prefers the higher id."""
    return 2.0 * (clip_id == reference_id) if reference_id else int(clip_id[0]) / 4


def rank_clips(clips, settings, **changes):
    query = Query(text="jump", narration="A man waves.", reference=clips[0], exclude=(clips[0].id,))
    return list(retrieve("more", [query], clips, Models(settings.but(pool=4, **changes)), 9)[0].ids)


@pytest.mark.parametrize("tournament", ["round-robin", "one-by-one"])
@pytest.mark.parametrize(("get_logit", "bias"), [(lambda *_: 0, -3), (lambda _, clip_id: int(clip_id[0]), 0)])
def test_a_judge_that_ignores_the_reference_is_not_used(
    settings, clips, monkeypatch, caplog, get_logit, bias, tournament
):
    tournament_prompts = install_judge(monkeypatch, get_logit, bias)
    unjudged = rank_clips(clips, settings, tournament="none")
    assert rank_clips(clips, settings, tournament=tournament, orders="one") == unjudged
    assert not tournament_prompts and caplog.text.count("is not used") == 1


@pytest.mark.parametrize("tournament", ["round-robin", "one-by-one"])
def test_an_accurate_judge_has_the_full_weight(settings, clips, monkeypatch, caplog, tournament):
    install_judge(monkeypatch, get_accurate_logit)
    unjudged = rank_clips(clips, settings, tournament="none")
    expected = sorted(unjudged[:4], reverse=True) + unjudged[4:]
    assert rank_clips(clips, settings, tournament=tournament) == expected != unjudged
    assert rank_clips(clips, settings, trust="full") == expected and "judge" not in caplog.text


def test_a_position_bias_is_measured_and_subtracted(settings, clips, monkeypatch):
    install_judge(monkeypatch, get_accurate_logit, position_bias=-5)
    assert calibrate_judge(Data((), Index(clips, Models(settings)))) == pytest.approx((14, 1, 1, -5))
    pool = rank_clips(clips, settings, tournament="none")[:4]
    assert rank_clips(clips, settings, orders="one", trust="full")[:4] == pool[::-1]
    assert rank_clips(clips, settings, orders="one")[:4] == sorted(pool, reverse=True)


def test_a_partly_accurate_judge_is_blended_with_the_first_stage(settings, clips, monkeypatch, caplog):
    def get_logit(reference_id, clip_id):
        return get_accurate_logit(reference_id, clip_id) * (-1 if reference_id == "3.mp4" else 1)

    install_judge(monkeypatch, get_logit)
    calibration = calibrate_judge(Data((), Index(clips, Models(settings))))
    assert calibration.accuracy == 12 / 14 and 0.4 < calibration.weight < 0.6
    pool = rank_clips(clips, settings, tournament="none")[:4]
    logits = np.array([get_accurate_logit(None, clip_id) for clip_id in pool])
    margins = (2 * expit(logits[:, None] - logits) - 1).sum(1) / 3
    expected_scores = calibration.weight * margins + (1 - calibration.weight) * np.array([1, 1 / 3, -1 / 3, -1])
    assert rank_clips(clips, settings)[:4] == [pool[index] for index in np.argsort(-expected_scores)]
    assert "has a weight of" in caplog.text
