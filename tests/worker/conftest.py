import pytest

from kvmesh.worker.speculative.row_cost import RowCost


@pytest.fixture
def free_rows(monkeypatch):
    """A tiny model's rows cost as much as its steps, so it would soon draft nothing."""
    monkeypatch.setattr(RowCost, "share", lambda self, batch: 1e-4)
    monkeypatch.setattr(RowCost, "measured", lambda self, batch: True)
