"""No credential gets out in an error or a log."""

import logging
import pickle
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twotower_core import redaction
from twotower_core.errors import InputError, TwotowerError, redacted_exceptions
from twotower_core.redaction import redact, redact_logs
from twotower_core.settings import Settings

URL = "http://ann:hunter2@127.0.0.1:5000/api"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (f"Request to {URL} failed", "Request to http://127.0.0.1:5000/api failed"),
        ("redis://:p%40ss@cache:6379/0", "redis://cache:6379/0"),
        ("postgresql+psycopg://ann:p@ss@db/feast", "postgresql+psycopg://db/feast"),
        ("s3://KEY:ab/cd+e@bucket/orders", "s3://bucket/orders"),
        ("https://t0ken@host/a", "https://host/a"),
        ("'https://host/a.csv?X-Amz-Signature=1&b=2' is gone", "'https://host/a.csv' is gone"),
        ("uri: root:Milvus@127.0.0.1:19530 is illegal", "uri: 127.0.0.1:19530 is illegal"),
        ("host=db password=abc port=5", "host=db password=*** port=5"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
    ],
)
def test_a_credential_is_known_by_its_place(text, redacted):
    assert redact(text) == redacted
    assert str(pickle.loads(pickle.dumps(InputError(text)))) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "recall@10 fell at 12:30. Write to ann@example.com",
        "http://127.0.0.1:5000/models/eats@champion",
        "sqlite:////home/ann@work/mlflow.db",
        "Run `twotower run` first.",
    ],
)
def test_other_text_is_unchanged(text):
    Settings(feast_registry="postgresql://twotower:twotower@db/feast")
    assert redact(text) == text


def test_a_credential_is_known_by_its_value(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "dapi-123")
    monkeypatch.setenv("TWOTOWER_REDIS_URL", "redis://:first1/second2@cache")
    Settings(milvus_token="root:Milvus", mlflow_uri="http://ann:p%40ss%20word@host")
    text = "dapi-123, 'first1', root:Milvus, p@ss word, p%40ss+word"
    assert redact(text) == "***, '***', ***, ***, ***"
    assert redact("Milvus is down.") == "Milvus is down."


@given(st.text("aB3 /?#@:%'\\é", max_size=12), st.sampled_from(["", "redis://"]), st.booleans())
def test_any_password_of_a_setting_goes(middle, scheme, encoded):
    password = f"Left1{middle}Right2"
    address = f"{scheme}ann:{quote(password, safe='') if encoded else password}@host"
    Settings(milvus_uri=address)
    redacted = redact(f"{address} {address!r} refused {password!r}")
    assert "Left1" not in redacted and "Right2" not in redacted
    assert "host" in redacted and "refused" in redacted


@pytest.mark.parametrize(("raised", "caught"), [(KeyError, TwotowerError), (InputError,) * 2])
def test_a_cause_that_holds_a_credential_is_not_printed(raised, caught):
    with pytest.raises(caught, match="It failed") as failure, redacted_exceptions():
        raise raised("It failed.") from OSError(URL)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


def test_a_harmless_exception_is_left_as_it_is():
    with pytest.raises(KeyError) as failure, redacted_exceptions():
        raise KeyError("a") from OSError("b")
    assert str(failure.value.__cause__) == "b"


def test_a_librarys_log_is_redacted(caplog):
    redact_logs()
    logging.getLogger("library").error("Retrying %s", URL, exc_info=OSError(URL))
    assert caplog.messages == [
        "Retrying http://127.0.0.1:5000/api\nOSError: http://127.0.0.1:5000/api"
    ]
