"""Say yes or no to each of some things, at the least total cost: a minimum cut."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from math import inf

YES, NO = "yes", "no"


class Decision:
    def __init__(self) -> None:
        # An edge costs its number if it leads from a yes to a no.
        self._edges: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))

    def add_cost(self, thing: Hashable, of_yes: float, of_no: float) -> None:
        self._edges[thing][NO] += max(of_yes - of_no, 0)
        self._edges[YES][thing] += max(of_no - of_yes, 0)

    def add_cost_of_any(self, answer: str, things: Iterable[Hashable], cost: float) -> None:
        """Add a cost that is paid once if any of the things gets this answer."""
        group = object()
        self.add_cost(group, cost * (answer == YES), cost * (answer == NO))
        for thing in things:
            start, end = (thing, group) if answer == YES else (group, thing)
            self._edges[start][end] = inf

    def yeses(self) -> set[Hashable]:
        """Send flow along shortest paths until none is left. What can still be reached is a yes."""
        while NO in (before := self._paths()):
            path: list[tuple[Hashable, Hashable]] = []
            end: Hashable = NO
            while end != YES:
                path.append((before[end], end))
                end = before[end]
            flow = min(self._edges[start][end] for start, end in path)
            for start, end in path:
                self._edges[start][end] -= flow
                self._edges[end][start] += flow
        return set(before)

    def _paths(self) -> dict[Hashable, Hashable]:
        before: dict[Hashable, Hashable] = {YES: YES}
        queue: list[Hashable] = [YES]
        for start in queue:
            for end, room in self._edges[start].items():
                if room > 0 and end not in before:
                    before[end] = start
                    queue.append(end)
            if NO in before:
                break
        return before
