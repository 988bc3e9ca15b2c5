from contextlib import contextmanager

import pytest

from parlab.ranks import processes


@contextmanager
def shared_host_set_aside():
    """Other settings need another host. The one that most tests share would take seconds to start again."""
    shared, processes._host = processes._host, None
    try:
        yield
    finally:
        own, processes._host = processes._host, shared
        if own:
            own.retire()


@pytest.fixture
def own_host():
    with shared_host_set_aside():
        yield


@pytest.fixture(scope="module", params=["fork", "spawn"])
def start(request):
    """Runs a module's tests with forked ranks, and with spawned ones as on macOS."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARLAB_START", request.param)
        patch.setenv("PARLAB_DEVICE", "cpu")
        if request.param == "fork":
            yield "fork"
        else:
            patch.setenv("PARLAB_SPARES", "2")
            with shared_host_set_aside():
                yield "spawn"
