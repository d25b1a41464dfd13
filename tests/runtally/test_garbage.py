import gc

import pytest

from runtally.garbage import collecting_less_often


@pytest.fixture(autouse=True)
def restored_threshold():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("own", "inside"), [(700, 10_000), (0, 0), (50_000, 50_000)])
def test_a_program_gets_its_own_threshold_back(own, inside):
    gc.set_threshold(own, 7, 8)
    with collecting_less_often():
        with collecting_less_often():
            pass
        assert gc.get_threshold()[:2] == (inside, 7)
    assert gc.get_threshold()[:2] == (own, 7)


def test_a_threshold_that_the_program_sets_meanwhile_stays():
    gc.set_threshold(700)
    with collecting_less_often():
        gc.set_threshold(1234)
    assert gc.get_threshold()[0] == 1234
