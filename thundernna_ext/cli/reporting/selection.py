"""Selects a report's examples from as many classes as possible."""

from collections import Counter
from collections.abc import Callable, Iterable

EXAMPLE_COUNT = 6


class ExampleQuota:
    """Filters a stream of candidates to those that `select_diverse` may return.

    It admits at most 14 for the default `size`, whatever the length and order of the stream.
    """

    def __init__(self, labels: Iterable[int] = (), size: int = EXAMPLE_COUNT) -> None:
        self.counts, self.size = Counter(labels), size

    def admit_label(self, label: int) -> bool:
        """Count a candidate, unless `size` others precede it in a round robin over the classes."""
        round_count = self.counts[label] + 1
        if sum(min(count, round_count) for count in self.counts.values()) >= self.size:
            return False
        self.counts[label] += 1
        return True


def select_diverse[T](
    candidates: Iterable[T],
    get_label: Callable[[T], int],
    count: int = EXAMPLE_COUNT,
    label_counts: Counter[int] | None = None,
) -> list[T]:
    """Repeatedly take the first candidate of a least used class. Update `label_counts`."""
    remaining, selected = list(candidates), list[T]()
    counts = Counter[int]() if label_counts is None else label_counts
    while remaining and len(selected) < count:
        index = min(range(len(remaining)), key=lambda i: counts[get_label(remaining[i])])
        selected.append(remaining.pop(index))
        counts[get_label(selected[-1])] += 1
    return selected
