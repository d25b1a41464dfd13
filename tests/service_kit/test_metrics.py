import pytest

from service_kit import metrics


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(metrics, "_declared", [])
    monkeypatch.setattr(metrics, "_registry", None)


def test_metrics_count_from_when_they_are_enabled():
    before = metrics.Counter("before_total", "Declared before.")
    before.inc(100)
    metrics.enable()
    before.inc(2)
    metrics.Gauge("after", "Declared after.").track(lambda: 7)
    lines = metrics.exposition().decode().splitlines()
    assert {"before_total 2.0", "after 7.0"} <= set(lines)


def test_label_values_are_bounded_and_nothing_is_lost():
    metrics.enable()
    tokens = metrics.Counter("tokens_total", "Tokens.", ["model"])
    for number in [*range(metrics.MAX_LABEL_VALUES + 30), 0]:
        tokens.inc(model=f"m{number}")
    lines = metrics.exposition().decode().splitlines()
    series = [line for line in lines if line.startswith("tokens_total{")]
    assert len(series) == metrics.MAX_LABEL_VALUES + 1
    assert {'tokens_total{model="other"} 30.0', 'tokens_total{model="m0"} 2.0'} <= set(series)
