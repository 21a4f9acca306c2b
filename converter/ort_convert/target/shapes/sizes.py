"""Arithmetic on sizes. A symbol names a polynomial over atoms, which are never negative.

Equal polynomials get one symbol, so equal symbols prove equal sizes. None is unknown, and so is
whatever it takes part in. A size that is not fixed is taken to be below 2**31.
"""

from collections.abc import Hashable, Iterable
from functools import reduce
from math import inf, prod
from typing import cast

from ort_convert.graph.value_types import Dimension
from ort_convert.target.shapes.polynomials import Polynomial, collected, quotient, times

LARGEST_SIZE = 2**31 - 1
MODEST_FACTOR = 4096
# These three limits keep the work per node constant, whatever the graph computes.
MAX_TERMS = 8
MAX_DEGREE = 8
MAX_BROADCAST = 16


class MisfitError(Exception):
    """Fixed sizes show that a node cannot run."""


class SizeAlgebra:
    def __init__(self) -> None:
        self.reserved: set[str] = set()  # The source's own symbols, which `fresh` avoids.
        self.learnt: list[tuple[str, int | None]] = []  # Earlier bounds, which `forget` restores.
        self._count = 0
        self._polynomials: dict[str, Polynomial] = {}
        self._symbols: dict[Polynomial, str] = {}
        self._atoms: dict[Hashable, str] = {}
        self._bounds: dict[str, int] = {}
        self._broadcasts: dict[str, frozenset[str]] = {}
        self._capped: dict[str, str] = {}  # A key is 1 in every run in which its value is 1.

    def fresh(self) -> str:
        self._count += 1
        while (symbol := f"#{self._count}") in self.reserved:
            self._count += 1
        return symbol

    def opaque(self, function: str, *arguments: Hashable) -> Dimension:
        """Name a size that depends on these arguments alone, in a way that is not followed."""
        if None in arguments:
            return None
        key = (function, *arguments)
        if key not in self._atoms:
            self._atoms[key] = self.fresh()
        return self._atoms[key]

    def add(self, left: Dimension, right: Dimension) -> Dimension:
        if left is None or right is None:
            return None
        if isinstance(left, int) and isinstance(right, int):
            return left + right
        if right == 0:
            return left
        return self._named(collected(self._terms(left) + self._terms(right)))

    def subtract(self, left: Dimension, right: Dimension) -> Dimension:
        return self.add(left, self.multiply(right, -1))

    def multiply(self, left: Dimension, right: Dimension) -> Dimension:
        if left is None or right is None:
            return None
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        if left == 1 or right == 1:
            return right if left == 1 else left
        return self._named(times(self._terms(left), self._terms(right)))

    def sum(self, sizes: Iterable[Dimension]) -> Dimension:
        return reduce(self.add, sizes, cast("Dimension", 0))

    def product(self, sizes: Iterable[Dimension]) -> Dimension:
        return reduce(self.multiply, sizes, cast("Dimension", 1))

    def floor_divide(self, left: Dimension, right: Dimension) -> Dimension:
        """The divisor is taken not to be 0, since a run would have failed before."""
        if left is None or right is None or right == 0:
            return None
        if isinstance(left, int) and isinstance(right, int):
            return left // right
        terms = self._terms(left)
        if isinstance(right, int) and right > 0:
            whole = self._named(collected((atoms, n // right) for atoms, n in terms))
            rest = self._named(collected((atoms, n % right) for atoms, n in terms))
            if isinstance(rest, int):
                return whole
            part = self.opaque("floor", rest, right)
            if rest is not None:
                self.learn(part, int(self.lowest(rest)) // right)
            return self.add(whole, part)
        if (exact := quotient(terms, self._terms(right))) is not None:
            return self._named(exact)
        is_natural = self.lowest(left) >= 0 and self.lowest(right) >= 0
        return self.opaque("floor", left, right) if is_natural else None

    def minimum(self, left: Dimension, right: Dimension) -> Dimension:
        if self.is_at_most(left, right):
            return left
        if self.is_at_most(right, left):
            return right
        bound = min(self.lowest(left), self.lowest(right))
        if bound < 0:
            return None
        symbol = self.opaque("min", frozenset((left, right)))
        self.learn(symbol, int(bound))
        for size, cap in ((left, right), (right, left)):
            if isinstance(symbol, str) and isinstance(size, str) and isinstance(cap, int):
                self._capped[symbol] = size
        return symbol

    def maximum(self, left: Dimension, right: Dimension) -> Dimension:
        if self.is_at_most(left, right):
            return right
        if self.is_at_most(right, left):
            return left
        bound = max(self.lowest(left), self.lowest(right))
        if bound < 0 or left is None or right is None:
            return None
        symbol = self.opaque("max", frozenset((left, right)))
        self.learn(symbol, int(bound))
        return symbol

    def one_or(self, size: Dimension, *deciders: Hashable) -> Dimension:
        """Name a size that is either 1 or `size`. Equal deciders give the same symbol."""
        if size == 1:
            return 1
        symbol = self.opaque("one or", size, *deciders)
        if isinstance(symbol, str) and isinstance(size, str):
            self._capped[symbol] = size
        self.learn(symbol, int(self.lowest(size) > 0))
        return symbol

    def broadcast(self, left: Dimension, right: Dimension) -> Dimension:
        if left == right or right == 1:
            return left
        if left == 1:
            return right
        if isinstance(left, int) and isinstance(right, int):
            raise MisfitError(f"cannot broadcast {left} with {right}")
        if isinstance(left, int) or isinstance(right, int):
            return left if isinstance(left, int) else right
        if left is None or right is None:
            return None
        members = self._members(left) | self._members(right)
        # min(n, 512) is 1 where n is, so next to n it decides nothing.
        members = frozenset(m for m in members if self._capped.get(m) not in members)
        if len(members) == 1:
            return min(members)
        if len(members) > MAX_BROADCAST:
            return self.opaque("broadcast", frozenset((left, right)))
        symbol = self.opaque("broadcast", members)
        self._broadcasts[str(symbol)] = members
        if self.lowest(left) > 0 and self.lowest(right) > 0:
            self.learn(symbol, 1)
        return symbol

    def lowest(self, size: Dimension) -> float:
        """A proved lower bound."""
        if not isinstance(size, str):
            return -inf if size is None else size
        terms = self._polynomials.get(size)
        if terms is None:
            return self._bounds.get(size, 0)
        return max(self._lowest_sum(terms), self._bounds.get(size, -inf))

    def is_filled(self, shape: Iterable[Dimension]) -> bool:
        """Whether a tensor of this shape is proved to have elements."""
        return all(self.lowest(size) > 0 for size in shape)

    def is_at_most(self, left: Dimension, right: Dimension) -> bool:
        if left is None or right is None:
            return False
        if isinstance(left, int):
            return left <= self.lowest(right)
        difference = collected(self._terms(right) + times(self._terms(left), (((), -1),)))
        return self._lowest_sum(difference) >= 0

    def fits(self, size: Dimension, bits: int) -> bool:
        """Modest multiples of sizes are taken to fit in so many bits. Powers and hashes are not."""
        if not isinstance(size, str):
            return size is not None and -(2 ** (bits - 1)) <= size < 2 ** (bits - 1)
        terms = self._terms(size)
        power = max(atoms.count(atom) for atoms, _ in terms for atom in atoms)
        is_modest = all(abs(factor) <= MODEST_FACTOR for _, factor in terms)
        return (is_modest and power == 1) if bits == 32 else power <= 1 + is_modest

    def is_zero_with(self, size: Dimension, other: Dimension) -> bool:
        """Whether `size` is 0 in every run in which `other` is."""
        if size is None or other is None:
            return False
        terms, others = self._terms(size), self._terms(other)
        if quotient(terms, others) is not None:
            return True
        if len(terms) != 1 or len(others) != 1:
            return False
        factors = {member for atom in terms[0][0] for member in self._members(atom)}
        causes = {m for atom in others[0][0] if self.lowest(atom) < 1 for m in self._members(atom)}
        return all(self.lowest(cause) > 0 for cause in causes - factors)

    def learn(self, size: Dimension, bound: int) -> None:
        """Note that a run fails unless the size is at least this."""
        if not isinstance(size, str) or self.lowest(size) >= bound:
            return
        self.learnt.append((size, self._bounds.get(size)))
        self._bounds[size] = bound
        for member in self._broadcasts.get(size, ()):
            self.learn(member, 1)
        terms = dict(self._polynomials.get(size, ()))
        needed = bound - terms.pop((), 0)
        if len(terms) == 1 and needed > 0:
            ((atoms, factor),) = terms.items()
            for atom in atoms if factor > 0 else ():
                self.learn(atom, -(-needed // factor) if len(atoms) == 1 else 1)

    def forget(self, kept: int) -> None:
        """Undo all that was learnt but the first `kept` bounds."""
        while len(self.learnt) > kept:
            symbol, before = self.learnt.pop()
            if before is None:
                del self._bounds[symbol]
            else:
                self._bounds[symbol] = before

    def _lowest_sum(self, terms: Polynomial) -> float:
        if any(atoms and factor < 0 for atoms, factor in terms):
            return -inf
        return sum(n * prod(self._bounds.get(atom, 0) for atom in atoms) for atoms, n in terms)

    def _members(self, symbol: str) -> frozenset[str]:
        return self._broadcasts.get(symbol) or frozenset((symbol,))

    def _terms(self, size: int | str) -> Polynomial:
        if isinstance(size, int):
            return (((), size),) if size else ()
        return self._polynomials.get(size) or (((size,), 1),)

    def _named(self, terms: Polynomial) -> Dimension:
        if not terms:
            return 0
        if len(terms) == 1:
            ((atoms, factor),) = terms
            if not atoms or (len(atoms) == 1 and factor == 1):
                return atoms[0] if atoms else factor
        if terms not in self._symbols:
            if len(terms) > MAX_TERMS or any(
                len(atoms) > MAX_DEGREE or abs(factor) >= LARGEST_SIZE for atoms, factor in terms
            ):
                return None
            symbol = self._symbols[terms] = self.fresh()
            self._polynomials[symbol] = terms
        return self._symbols[terms]
