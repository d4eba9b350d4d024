import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from twotower_serving.api.auth import Auth


def status(api_key, path="/v1/events", **headers):
    client = TestClient(Auth(PlainTextResponse("in"), api_key), base_url="http://127.0.0.1:8000")
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return client.post(path, headers=headers).status_code


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost", "LOCALHOST:1", "[::1]:8000"])
def test_without_a_key_this_machines_programs_and_own_page_may_call(host):
    assert status(None, host=host) == 200
    assert status(None, host=host, origin=f"http://{host}") == 200


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:9000", "null"])
def test_another_origins_page_may_not(origin):
    assert status(None, origin=origin) == 403
    assert status("key", origin=origin, authorization="Bearer key") == 403


@pytest.mark.parametrize("host", ["other.example:8000", "127.0.0.1.other.example", "[", ""])
def test_nor_may_a_page_whose_name_was_rebound_to_this_machine(host):
    assert status(None, host=host, origin=f"http://{host}") == 403


def test_a_key_guards_the_data_and_leaves_the_probes_open():
    assert status("key") == status("key", "/metrics") == 401
    assert status("key", authorization="Bearer keys") == status("key", x_api_key="") == 401
    assert status("key", authorization="Bearer key", host="feeds.example") == 200
    assert status("key", x_api_key="key") == status("key", "/readyz") == 200
