"""S3's throttling, endpoints and profiles, against SeaweedFS."""

import json
import os
import secrets
import sys
import time

import pytest
from obstore.exceptions import PermissionDeniedError
from obstore.store import S3Store

from tests.fleet import proxies, servers
from tests.fleet.proxies import through
from tests.fleet.servers import host
from tests.store.clients import value
from tests.waiting import until
from ucm.store.core.remote.backends import s3, s3_credentials
from ucm.store.core.remote.tier import MAX_STRIKES

pytestmark = pytest.mark.slow

VALID_KEY = servers.ENVIRONMENT["AWS_ACCESS_KEY_ID"]
# A profile's `credential_process`. It gives the keys in a file, to expire after some seconds.
KEY_PROGRAM = """
import datetime, json, sys
file, seconds = sys.argv[1:]
expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=int(seconds))
print(json.dumps({"Version": 1, "Expiration": expiry.isoformat(), **json.load(open(file))}))
open(file + ".runs", "a").write("run\\n")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.SeaweedFS(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(autouse=True)
def _no_endpoint_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_ENDPOINT")]:
        monkeypatch.delenv(name)


@pytest.fixture
def aws_folder(server, tmp_path, monkeypatch):
    """Stands for ~/.aws. Its profile `cache` is the only source of credentials."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "cache")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_that_asks_to_slow_down_is_tried_again_and_is_no_outage(server, status):
    namespace = secrets.token_hex()
    with (
        proxies.throttling(server.port, status) as proxy,
        host(through(proxy, server), namespace=namespace) as writer,
        host(through(proxy, server), namespace=namespace) as reader,
    ):
        assert writer.get("a") is None and reader.get("a") is None
        proxy.refusals = 3
        assert writer.put("a", value(1)) and writer.flush() and not proxy.refusals
        proxy.refusals = 3
        assert reader.get("a") == value(1) and not proxy.refusals
        proxy.refusals = 1 << 30
        assert writer.put("b", value(2)) and not writer.flush()
        assert not any(reader.get(str(n)) for n in range(2 * MAX_STRIKES))
        proxy.refusals = 0
        until(lambda: reader.get("b") == value(2))
        for stats in (writer.stats(), reader.stats()):
            assert stats["remote_throttled"] and "remote_outages" not in stats


@pytest.mark.parametrize(
    "right, others",
    [
        ("the URL", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
        ("AWS_ENDPOINT_URL_S3", []),
        ("AWS_ENDPOINT_URL_S3", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
        ("AWS_ENDPOINT_URL", ["AWS_ENDPOINT"]),
        ("AWS_ENDPOINT", []),
    ],
)
@pytest.mark.parametrize("other_value", ["https://127.0.0.1:{port}", ""])
def test_the_most_specific_endpoint_is_used(server, monkeypatch, right, others, other_value):
    url = server.url
    if right != "the URL":
        url = url.partition("?")[0]
        monkeypatch.setenv(right, f"http://127.0.0.1:{server.port}")
    for name in others:  # The server speaks no TLS, so a request to one of these fails.
        monkeypatch.setenv(name, other_value.format(port=server.port))
    name = secrets.token_hex()
    s3.S3Backend(url, 5).write(name, memoryview(b"12345"))
    monkeypatch.undo()
    assert bytes(server.tier().read(name)) == b"12345"


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:9000"])
def test_an_endpoint_that_is_no_url_is_refused_by_its_name(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    with pytest.raises(ValueError, match="AWS_ENDPOINT_URL_S3 must begin with http"):
        s3.S3Backend("s3://bucket", 5)


@pytest.mark.parametrize(
    "path, folder", [("", ""), ("/", ""), ("/a b/c/", "a b/c/"), ("/a%20b+%C3%A9", "a b+é/")]
)
def test_the_urls_path_is_the_prefix_of_each_object(server, path, folder):
    endpoint = f"http://127.0.0.1:{server.port}"
    name = secrets.token_hex()
    s3.S3Backend(f"s3://cache{path}?endpoint={endpoint}", 5).write(name, memoryview(b"12345"))
    bucket = S3Store("cache", endpoint=endpoint, client_options={"allow_http": True})
    assert bucket.head(folder + name)["size"] == 5


def give_key_by_program(folder, key, seconds):
    keys = {"AccessKeyId": key, "SecretAccessKey": servers.PASSWORD}
    (folder / "keys").write_text(json.dumps(keys))
    if not (folder / "config").exists():
        (folder / "program.py").write_text(KEY_PROGRAM)
        command = f"{sys.executable} -S {folder}/program.py {folder}/keys {seconds}"
        (folder / "config").write_text(f"[profile cache]\ncredential_process = {command}\n")


def test_a_profiles_credentials_are_not_used_after_they_expire(server, aws_folder):
    lifetime = 3
    give_key_by_program(aws_folder, "expiring", lifetime)
    tier = server.tier()
    with pytest.raises(PermissionDeniedError):
        tier.sizes(["absent"])
    give_key_by_program(aws_folder, VALID_KEY, lifetime)
    time.sleep(lifetime)
    assert tier.sizes(["absent"]) == [0]


def test_a_profiles_program_does_not_run_for_each_request(server, aws_folder):
    give_key_by_program(aws_folder, VALID_KEY, 600)  # boto3 would renew these at each use.
    tier = server.tier()
    assert tier.sizes(["absent"]) == [0]
    runs = (aws_folder / "keys.runs").read_text()
    assert tier.sizes(["absent"] * tier.probes) == [0] * tier.probes
    assert (aws_folder / "keys.runs").read_text() == runs


@pytest.mark.parametrize("file, section", [("credentials", "cache"), ("config", "profile cache")])
def test_keys_that_are_renewed_in_a_profiles_file_are_used(
    server, aws_folder, monkeypatch, file, section
):
    def write_key(key):
        lines = [f"[{section}]", f"aws_access_key_id = {key}"]
        lines.append(f"aws_secret_access_key = {servers.PASSWORD}")
        (aws_folder / file).write_text("\n".join(lines))

    monkeypatch.setattr(s3_credentials, "HOLD_SECONDS", (60, 0.1))
    write_key("expired-key")
    tier = server.tier()
    with pytest.raises(PermissionDeniedError):
        tier.sizes(["absent"])
    write_key(VALID_KEY)
    until(lambda: tier.sizes(["absent"]) == [0], 10)
