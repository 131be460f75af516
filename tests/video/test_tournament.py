import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stt_lib.models.mllms.choices import parse_choice
from stt_lib.video.tournament import VERDICTS, Tournament

STRENGTHS = st.integers(1, 20).flatmap(lambda size: st.permutations(range(size)))


def play_tournament(strengths, is_swiss):
    tournament, games = Tournament(len(strengths), is_swiss), []
    while pairs := tournament.start_round():
        for first, second in pairs:
            tournament.record_verdict(
                (first, second), [strengths[first] > strengths[second], strengths[first] < strengths[second], 0, 0]
            )
        games += pairs
    return tournament.compute_scores(), games


@given(STRENGTHS)
def test_round_robin_with_an_oracle_scores_wins_minus_losses(strengths):
    game_count = len(strengths) - 1
    assert play_tournament(strengths, False)[0] == pytest.approx(
        [(wins - (game_count - wins)) / max(game_count, 1) for wins in strengths]
    )


@given(STRENGTHS)
def test_swiss_with_an_oracle_finds_the_best_in_few_games_and_none_twice(strengths):
    (scores, games), size = play_tournament(strengths, True), len(strengths)
    assert np.flatnonzero(scores == scores.max()).tolist() == [np.argmax(strengths)]
    assert len(set(map(frozenset, games))) == len(games) <= size // 2 * math.ceil(math.log2(size))


def test_a_tie_scores_zero_and_neither_is_a_loss_for_both():
    tournament = Tournament(4)
    tournament.record_verdict((0, 1), [0, 0, 1, 0])
    tournament.record_verdict((2, 3), [0, 0, 0, 1])
    assert tournament.compute_scores().tolist() == [0, 0, -1, -1]


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("A", "first"),
        (" (B)", "second"),
        ("B. Video B, since A is wrong", "second"),
        ("Answer: D", "neither"),
        ("Video A is better.", "first"),
        ("A woman waves in video B.", "second"),
        ("It's a tie.", "tie"),
        ("A or B", None),
        ("", None),
    ],
)
def test_an_answer_is_parsed_or_gets_zero_probabilities(answer, verdict):
    assert parse_choice(answer, VERDICTS) == [float(name == verdict) for name in VERDICTS]
