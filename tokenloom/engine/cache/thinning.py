"""Which of a sequence's saved states to give up, when together they outweigh its keys and values."""

from collections.abc import Container, Sequence

_NEAR = 256  # a prompt is about as likely to part from this one anywhere in so many last positions


def surplus(positions: Sequence[int], needed: Container[int], most: int, length: int) -> list[int]:
    """Those of the ascending `positions` to drop, so that `most` are left, or else only the `needed`.

    A later prompt that parts from this one is computed from the last state before that place. Taking the chance of
    a place to fall with its distance from the end, the state goes whose loss adds the least to the expected work.
    """
    kept, dropped = [0, *positions, length], []

    def loss(index: int) -> float:
        before, position, after = kept[index - 1 : index + 2]
        return (position - before) * (after - position) / (length - position + _NEAR)

    while len(kept) - 2 > most and (optional := [i for i in range(1, len(kept) - 1) if kept[i] not in needed]):
        dropped.append(kept.pop(min(optional, key=loss)))
    return dropped
