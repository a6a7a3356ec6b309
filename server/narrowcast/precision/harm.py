"""Measures how much each node harms the outputs, in a bounded number of trials.

A trial lowers one group of nodes alone. Independent errors add in squares, so the group's squared error is
its harm. With too many nodes for one trial each, the worst groups are halved until the trials run out,
and within a group the harm is shared out by each node's prior.
"""

import time
from collections.abc import Callable, Mapping, Sequence

_TRIALS = (12, 80)  # at least, at most
_NOT_FINITE = 1e12


def measure_harm(
    units: Sequence[str],
    error_of: Callable[[Sequence[str]], float],
    prior: Mapping[str, float],
    seconds: float,
    progress: Callable[[str], None],
) -> dict[str, float]:
    """The squared error of each unit. `units` are in graph order; `prior` may be empty."""
    groups: dict[tuple[str, ...], float] = {}

    def measure(group: Sequence[str]) -> None:
        groups[tuple(group)] = min(error_of(group), _NOT_FINITE) ** 2

    start = time.perf_counter()
    measure(units[:1])
    trials = min(max(int(seconds / (time.perf_counter() - start)), _TRIALS[0]), _TRIALS[1])
    pending = _split(units[1:], len(units) - 1 if len(units) <= trials else trials // 2)
    for done in range(1, trials + 1):
        if not pending:
            divisible = [group for group in groups if len(group) > 1]
            if not divisible or done == trials:
                break
            worst = max(divisible, key=lambda group: groups[group] * len(group))
            del groups[worst]
            pending = _split(worst, 2)
        progress(f"ranking {len(units)} nodes by harm: trial {done} of at most {trials}")
        measure(pending.pop())
    harm = {}
    for group, total in groups.items():
        weights = [prior.get(unit, 1.0) ** 2 + 1e-12 for unit in group]
        scale = total / sum(weights)
        harm.update({unit: weight * scale for unit, weight in zip(group, weights, strict=True)})
    return harm


def _split(units: Sequence[str], count: int) -> list[Sequence[str]]:
    return [units[len(units) * part // count : len(units) * (part + 1) // count] for part in range(count)]
