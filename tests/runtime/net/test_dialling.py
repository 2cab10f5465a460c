"""Which peers an endpoint tries to connect to."""

from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.tokens import write_token


def test_a_caller_that_has_left_before_its_answer_is_not_dialled(tmp_path):
    write_token(token := str(tmp_path / "token"))
    site = Site(str(tmp_path), "ab" * 28, "127.0.0.1:1", networked=True, token_file=token)
    loop = EventLoop()
    endpoint = Endpoint(loop, site, "agent")
    try:
        assert endpoint.dial("58c3f7a8579dffff") is None
    finally:
        endpoint.close()
        loop.close()
