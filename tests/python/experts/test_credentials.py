"""`Credentials` and `tokenferry certs`."""

import dataclasses
import ssl
import stat
from contextlib import suppress

import pytest

from tokenferry import Credentials, Error, InvalidArgument
from tokenferry.cli import certs as command


def certs(folder, *names):
    command.certs(folder, list(names))


def test_certs_pass_a_strict_check_and_keys_are_private(tmp_path):
    folder = tmp_path / "new" / "pki"
    certs(folder, "a", "b.example")
    assert {file.name for file in folder.iterdir()} == {
        f"{name}.{kind}" for name in ("ca", "a", "b.example") for kind in ("pem", "key")
    }
    assert {stat.S_IMODE(key.stat().st_mode) for key in folder.glob("*.key")} == {0o600}

    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
    for context, name in ((client, "a"), (server, "b.example")):
        context.load_cert_chain(folder / f"{name}.pem", folder / f"{name}.key")
        context.load_verify_locations(folder / "ca.pem")
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
    ends = (
        client.wrap_bio(back, there, server_hostname="b.example"),
        server.wrap_bio(there, back, server_side=True),
    )
    for end in ends * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert ends[1].getpeercert()["subjectAltName"] == (("DNS", "a"),)


def test_certs_writes_nothing_if_a_file_exists(tmp_path):
    (tmp_path / "b.key").write_text("mine")
    with pytest.raises(Error, match=r"b\.key: File exists"):
        certs(tmp_path, "a", "b")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("b.key", "mine")]


@pytest.mark.parametrize("name", ["", "ca", "a", "../b", "b,DNS:c", "*.b", "b" * 65])
def test_certs_refuses_a_bad_name(tmp_path, name):
    with pytest.raises(InvalidArgument, match="certs: "):
        certs(tmp_path / "pki", "a", name)
    assert not list(tmp_path.iterdir())


def test_credentials_are_checked_and_frozen(tmp_path):
    good = Credentials(tmp_path / "a.pem", "a.key", "ca.pem", ["a"])
    assert good.allowed_names == ("a",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        good.key = "b.key"
    for field, value in [("key", None), *(("allowed_names", bad) for bad in ("a", [], [1]))]:
        with pytest.raises(InvalidArgument, match=field):
            dataclasses.replace(good, **{field: value})
