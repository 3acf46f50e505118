"""Credentials reach neither an error nor the log."""

import os
import subprocess
import time

import pytest

from orcalike import StorageError, UserCodeError
from orcalike.cluster.logs import EngineLog
from orcalike.io import storage
from orcalike.utils.redaction import redacted, redacted_arguments, redacted_setting


def test_secrets_in_a_uri_stay_out_of_errors():
    with pytest.raises(StorageError) as info:
        storage.read_bytes("nosuch://me:hunter2@store/model.keras?sig=abc123")
    assert "store/model.keras" in str(info.value)
    assert "hunter2" not in str(info.value)
    assert "abc123" not in str(info.value)


@pytest.mark.parametrize(
    "text",
    [
        "-Dspark.hadoop.fs.s3a.secret.key=hunter2 -Xmx1g",
        "fs.azure.account.key.store.dfs.core.windows.net=hunter2",
        "jdbc:sqlserver://db;user=me;Password=hunter2;",
        "{'user': 'me', 'password': 'hunter2'}",
        "AWS_SESSION_TOKEN=hunter2",
        "{'api_key': 'hunter2'}",
        "--token=hunter2",
        "{'Authorization': 'Bearer hunter2'}",
        "Server=db;UID=me;PWD=hunter2",
        "the key hunter2hunter2 was refused",
    ],
)
def test_settings_and_variables_named_like_secrets(text, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")
    error = UserCodeError(text, 0, text)
    assert "hunter2" not in str(error) + error.user_traceback
    assert "***" in str(error)


@pytest.mark.parametrize(
    "name", ["api_key", "token", "hf_token", "apiKey", "DB_PWD", "credentials", "private-key"]
)
def test_a_recorded_setting_or_argument_with_such_a_name(name):
    assert redacted_setting(f"config.{name}", "two hunter2") == "***"
    assert redacted_setting("db", {"port": 5, name: "two hunter2"}) == str({"port": 5, name: "***"})
    assert "hunter2" not in redacted_arguments([f"--{name}", "two hunter2", f"--{name}=hunter2"])
    assert redacted_arguments(["--max_tokens", "5", "x"]) == "['--max_tokens', '5', 'x']"


def test_ordinary_text_is_left_alone():
    text = "Set max_tokens=100. Column 'password' has a null, in s3://bucket/a@b/part?.csv"
    text += f" or {os.getcwd()}: {{'mask_token': 'pad'}}"
    assert redacted(text) == text


def test_a_child_process_cannot_put_one_in_the_log():
    log = EngineLog()
    with log.pipe() as output:
        subprocess.run(["echo", "read s3a://me:hunter2@bucket/x"], stdout=output, timeout=10)
    deadline = time.monotonic() + 10
    while not log.path.read_text() and time.monotonic() < deadline:
        time.sleep(0.01)
    log.close()
    assert log.path.read_text() == "read s3a://me:***@bucket/x\n"
    log.path.unlink()
