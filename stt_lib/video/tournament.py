"""Rank a pool by pairwise verdicts. Players are numbered from 0, in the first stage's order."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

VERDICTS = ("first", "second", "tie", "neither")
type Pair = tuple[int, int]


class Tournament:
    """It advances one round at a time, so that the rounds of many tournaments can be judged in one batch."""

    def __init__(self, size: int, is_swiss: bool = False) -> None:
        self._size, self._is_swiss = size, is_swiss
        self._rounds_left = math.ceil(math.log2(max(size, 1))) if is_swiss else 1
        self._margins: list[dict[int, float]] = [{} for _ in range(size)]  # by player, then by opponent

    def start_round(self) -> list[Pair]:
        """Round robin has one round of all pairs. Swiss has log2(size), each between neighbours in the standings."""
        self._rounds_left -= 1
        if self._rounds_left < 0:
            return []
        if not self._is_swiss:
            return list(combinations(range(self._size), 2))
        unpaired, pairs = np.argsort(-self.compute_scores(), kind="stable").tolist(), []
        if len(unpaired) % 2:  # the bye goes to the lowest of those with the most games
            unpaired.remove(max(reversed(unpaired), key=lambda player: len(self._margins[player])))
        while unpaired:
            player = unpaired.pop(0)
            if opponents := [other for other in unpaired if other not in self._margins[player]]:
                unpaired.remove(opponents[0])
                pairs.append((player, opponents[0]))
        return pairs

    def record_verdict(self, pair: Pair, probabilities: Sequence[float]) -> None:
        """`probabilities` are those of `VERDICTS`. "Neither" is a loss for both players."""
        (first, second), (first_wins, second_wins, _, neither) = pair, probabilities
        self._margins[first][second] = first_wins - second_wins - neither
        self._margins[second][first] = second_wins - first_wins - neither

    def compute_scores(self) -> np.ndarray:
        """Each player's expected wins minus losses, divided by its number of games.

        >>> tournament = Tournament(3)
        >>> for pair in tournament.start_round():
        ...     tournament.record_verdict(pair, [0, 1, 0, 0])
        >>> tournament.compute_scores().tolist()
        [-1.0, 0.0, 1.0]
        """
        return np.array([sum(margins.values()) / max(len(margins), 1) for margins in self._margins])
