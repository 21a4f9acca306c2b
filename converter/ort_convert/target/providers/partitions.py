"""Group the units that a provider takes into the partitions that the runtime would make.

A partition grows until every unit that can run next is refused and reads from it. So it need not
be connected, and no path leaves it and comes back.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator

from ort_convert.graph.walk import names_read
from ort_convert.target.providers.units import NodeUnit

# The arguments are a unit, and the values that the growing partition has made so far.
Takes = Callable[[NodeUnit, Container[str]], bool]


def partition(units: list[NodeUnit], takes: Takes) -> Iterator[list[NodeUnit]]:
    makers = {name: unit for unit in units for n in unit.nodes for name in n.outputs if name}
    readers: dict[NodeUnit, list[NodeUnit]] = {unit: [] for unit in units}
    missing = {}
    for unit in units:
        names = (name for node in unit.nodes for name in names_read(node))
        sources = {makers[name] for name in names if name in makers} - {unit}
        missing[unit] = len(sources)
        for source in sources:
            readers[source].append(unit)
    ready = deque(unit for unit in units if not missing[unit])
    while ready:
        members: list[NodeUnit] = []
        made: set[str] = set()
        downstream: set[NodeUnit] = set()
        postponed: deque[NodeUnit] = deque()
        while ready:
            unit = ready.popleft()
            if takes(unit, made):
                members.append(unit)
                made.update(unit.node.outputs)
                downstream.update(readers[unit])
            elif unit in downstream:
                postponed.append(unit)
                continue
            for reader in readers[unit]:
                missing[reader] -= 1
                if not missing[reader]:
                    ready.append(reader)
        if members:
            yield members
        ready = postponed
