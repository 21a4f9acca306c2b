"""The type for a set of runtime releases."""

from ort_convert.target.operators.releases import (
    ALL_RELEASES,
    NEWEST_RELEASE,
    NO_RELEASES,
    RELEASES,
    parse_release,
    releases_from,
)


def test_set_operations():
    two = parse_release("1.20.1") | parse_release("1.17")
    assert [name for name in RELEASES if two & parse_release(name)] == ["1.17", "1.20"]
    assert two & releases_from("1.18") == parse_release("1.20")
    assert two - releases_from("1.18") == parse_release("1.17")
    assert two
    assert not two & NEWEST_RELEASE
    assert len({two, two & ALL_RELEASES, two | NO_RELEASES}) == 1


def test_oldest_and_later():
    two = parse_release("1.20") | parse_release("1.17")
    assert (two.oldest, ALL_RELEASES.oldest, NO_RELEASES.oldest) == ("1.17", RELEASES[0], None)
    assert two.and_later() == releases_from("1.17")
    assert NO_RELEASES.and_later() == NO_RELEASES
