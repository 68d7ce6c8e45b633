"""What a release made public stays. A line of surface.txt may be added, and never changed."""

from pathlib import Path

from tests.compatibility.surface import surface


def test_the_public_surface_is_the_pinned_one():
    pinned = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    now = set(surface())
    assert not sorted(pinned - now), "programs written against a release would break"
    assert not sorted(now - pinned), "make these private, or pin them in surface.txt"
