"""Which requests of different lengths run together."""

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.engines.buckets import bucket

_LEAST_FILL = 0.75  # the share of a batch's tokens that its callers sent, with rows and lengths padded


class Text(NamedTuple):
    rows: int
    tokens: int  # as sent, over all rows
    length: int  # once padded
    size: int  # in bytes


def fullest_batch(texts: Sequence[Text], most_rows: int, most_size: int) -> list[int]:
    """The positions of the most rows that can run with the first text, and waste at most a quarter.

    Texts of the first one's own padded length may always join it: apart, they would waste as much.
    """
    first, best, best_rows = texts[0], [0], texts[0].rows
    longest_first = sorted(range(1, len(texts)), key=lambda position: -texts[position].length)
    for length in sorted({text.length for text in texts if text.length >= first.length}):
        chosen, (rows, tokens, _, size), count = [0], first, 0
        for position in longest_first:
            text = texts[position]
            if text.length > length or rows + text.rows > most_rows or size + text.size > most_size:
                continue
            chosen.append(position)
            rows, tokens, size = rows + text.rows, tokens + text.tokens, size + text.size
            if rows > best_rows and (
                text.length == length == first.length or tokens >= _LEAST_FILL * bucket(rows) * length
            ):
                best_rows, count = rows, len(chosen)
            if rows == most_rows:
                break
        if count:
            best = chosen[:count]
        if best_rows == most_rows:
            break
    return sorted(best)
