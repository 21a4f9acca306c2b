"""Polynomials with integer coefficients, in one form each, so that equal ones compare equal."""

from collections.abc import Iterable

Monomial = tuple[str, ...]  # Sorted atoms, repeated for a power. The constant term has none.
Term = tuple[Monomial, int]
Polynomial = tuple[Term, ...]  # The terms are sorted, and no coefficient is 0.


def collected(terms: Iterable[Term]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted([term for term in sums.items() if term[1]]))


def times(left: Polynomial, right: Polynomial) -> Polynomial:
    return collected([(tuple(sorted(a + b)), m * n) for a, m in left for b, n in right])


def quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Return None unless the division leaves no remainder."""
    if not divisor:
        return None
    atoms, factor = max(divisor, key=_degree_first)
    terms: list[Term] = []
    while dividend:
        monomial, coefficient = max(dividend, key=_degree_first)
        if coefficient % factor or len(terms) > 16:
            return None
        rest = list(monomial)
        for atom in atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        terms.append((tuple(rest), coefficient // factor))
        dividend = collected(dividend + times(divisor, ((tuple(rest), -terms[-1][1]),)))
    return collected(terms)


def _degree_first(term: Term) -> tuple[int, Monomial]:
    return len(term[0]), term[0]
