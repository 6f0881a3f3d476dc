import pytest

from rewritelang.check.budget import timing


@pytest.fixture(autouse=True)
def every_form_is_faster(monkeypatch):
    """No test depends on the clock. The exact side comes first, and each later form is slower."""

    def seconds(contestants, effort):
        return [1.0, *(0.1 * place for place in range(1, len(contestants)))][: len(contestants)]

    monkeypatch.setattr(timing, "seconds", seconds)
