"""A seeded property: however alike the chats are and whatever the client edits, no turn gets another's reasoning.

`make soak` plays the same chats for 100,000 turns.
"""

import tempfile
import unittest
from pathlib import Path

from .support.interleaved_chats import Player, broken_limits

TURNS = 400


class InterleavedChats(unittest.TestCase):
    def play(self, ids):
        with tempfile.TemporaryDirectory() as folder:
            player = Player(Path(folder, "store"), 1, ids).play(TURNS)
        self.assertEqual(broken_limits(player, ids), [])
        # A ladder that restored nothing would never be wrong either.
        self.assertLess(player.counts["lost answer"] + player.counts["lost call"], TURNS / 10)

    def test_with_random_ids_nothing_is_wrong_lost_or_refused(self):
        self.play("random")

    def test_with_counted_ids_nothing_is_wrong_and_little_is_refused(self):
        self.play("counted")

    def test_with_the_ids_that_kimis_turns_get_nothing_is_wrong_lost_or_refused(self):
        self.play("Kimi's")
