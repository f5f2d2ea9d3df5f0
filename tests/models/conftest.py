import pytest

from thundernna_ext.runtime.suites import cascade, gradient_stages, queries, tiers


@pytest.fixture(autouse=True)
def shorten_cascade(monkeypatch):
    """The models here are nearly linear, so the long stages would only cost time."""
    monkeypatch.setattr(queries, "FULL_QUERY_COUNT", 300)
    monkeypatch.setattr(cascade, "_FIRST_QUERY_COUNT", 20)
    monkeypatch.setattr(cascade, "_QUERY_STAGES", ())
    monkeypatch.setattr(gradient_stages, "LONG_STEPS", 5)
    monkeypatch.setattr(tiers, "LONG_STEPS", 5)
    monkeypatch.setattr(queries, "DECISION_QUERY_COUNT", 50)
