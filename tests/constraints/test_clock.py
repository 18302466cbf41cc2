"""A constraint is charged for its own work."""

import gc
from unittest import mock

import pytest

from tokenloom.constraints import limits


def test_a_full_collection_is_not_charged_and_other_long_work_is(monkeypatch):
    clock_time = mock.Mock(return_value=1.0)
    monkeypatch.setattr(limits, "time", mock.Mock(thread_time=clock_time))
    monkeypatch.setattr(limits, "_TIME", limits._ThreadTime())
    gc.disable()
    try:
        clock = limits.Clock(0.4)
        gc.collect()
        clock_time.return_value += 5
        clock.check()
        clock_time.return_value += 0.5
        with pytest.raises(limits.OutOfTimeError):
            clock.check()
    finally:
        gc.enable()
