import pytest

from texbias.tracking.store import TrackingStore


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Shared, since creating one takes seconds. Each test uses its own sweep names."""
    return TrackingStore(tmp_path_factory.mktemp("store"), create=True)
