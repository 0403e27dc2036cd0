import pytest

from torchstein.goodness import reading, stream


@pytest.fixture
def small_pieces(monkeypatch):
    """Streams overflow at a few hundred rows, as real ones do at many thousands."""
    monkeypatch.setattr(stream, "MOST_WAITING", 256)
    monkeypatch.setattr(reading, "HELD_CELLS", 2000)
