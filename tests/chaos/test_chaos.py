"""A short chaos run."""

import pytest

from tests.chaos.soak import growing
from tests.chaos.storm import storm
from tests.support.postgres import find_postgres


@pytest.mark.timeout(600)
def test_the_books_are_exact_after_every_kind_of_fault(tmp_path, forks):
    if not find_postgres():
        pytest.skip("PostgreSQL is not installed")
    aftermath = storm(tmp_path, seed=1, runs=60, faults=10, forks=forks)
    assert aftermath.violations == {}
    assert len(aftermath.faults) == 10
    assert any(run.writes[-1].invocation > 1 for run in aftermath.runs)


def test_growth_is_told_from_warming_up():
    warming = {"executor MB": [60, 90, 130, 131, 130, 131, 132, 131], "outbox rows": [9, 0] * 4}
    assert growing(warming) == []
    assert len(growing({"executor MB": range(100, 120), "outbox rows": range(0, 200, 10)})) == 2
