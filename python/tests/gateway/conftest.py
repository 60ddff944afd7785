import pytest
from gateway_support import Gateway, count, serving


@pytest.fixture
def serve(daemon):
    with serving() as serve:
        serve("echo", lambda arrays: arrays)
        serve("count", count)
        yield serve


@pytest.fixture
def gateway(request, serve, programs):
    gateway = Gateway(programs, *getattr(request, "param", []))
    yield gateway
    gateway.close()
    if not gateway.process.stderr.closed:
        gateway.process.terminate()
        assert gateway.log() == ""
