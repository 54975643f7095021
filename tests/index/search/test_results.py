import pytest

from keras_vlad import Item
from keras_vlad.index.search.results import Match, SearchResult


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a b.jpg", "a b.jpg"), ("a\nb.jpg", r'"a\nb.jpg"'), ("a\u2028b", r'"a\u2028b"'), ('"a', r'"\"a"')],
)
def test_text_output_has_one_line_per_name(name, expected):
    match = Match(name, person=name, score=1, confidence=0.9, row=0)
    result = SearchResult(item=Item(name), matches=(match,), verdict="match")
    assert str(result).splitlines() == [
        f"{expected}: match",
        f"   1.000  confidence 0.90  {expected}  {expected}",
    ]
    assert result.to_json()["query"] == result.to_json()["matches"][0]["path"] == name
