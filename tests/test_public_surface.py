import json

from tests.public_surface import PINNED, surface


def test_the_public_names_and_signatures_are_the_promised_ones():
    """A name or an optional argument may be added, and then pinned. Once released, none may change or leave."""
    pinned, found = json.loads(PINNED.read_text()), surface()
    assert {name: (was, found.get(name)) for name, was in pinned.items() if found.get(name) != was} == {}
    assert sorted(found.keys() - pinned.keys()) == [], "Hide these, or pin them with `python -m tests.public_surface`."
