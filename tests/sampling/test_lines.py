"""An editor's limits on the lines of a suggestion."""

import random
import re
from itertools import pairwise
from unittest import mock

from tests.sampling.test_text import stream
from tokenloom.sampling.lines import LineLimits


def written(pieces, limits, stops=()):
    return stream(pieces, stops, line_limits=limits)


def test_an_answer_ends_where_a_line_is_indented_less_however_its_tokens_are_cut():
    rng = random.Random(0)
    for _ in range(500):
        text, indent = "".join(rng.choices("aé \t\n", [2, 1, 6, 1, 2], k=20)), rng.randint(1, 3)
        outdented = re.search(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])", text)
        data = text.encode()
        cuts = [0, *sorted(rng.sample(range(len(data)), 6)), len(data)]
        pieces = [data[start:end] for start, end in pairwise(cuts)]
        expected = text[: outdented.end()] if outdented else text
        assert written(pieces, LineLimits(indent), ["\n\0"]) == expected
        assert written(pieces, LineLimits(indent), ["aé"]) == expected.split("aé")[0]


def test_once_the_time_is_up_the_answer_ends_with_its_line():
    with mock.patch("tokenloom.sampling.lines.time") as clock:
        clock.monotonic.side_effect = [100, 100.4, 100.6, 100.7]
        assert written([b"a\n", b"b\n", b"c", b"d\ne"], LineLimits(seconds=0.5)) == "a\nb\ncd\n"
