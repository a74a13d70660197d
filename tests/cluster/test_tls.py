"""TLS for callers and mutual TLS between services, with certificates made here."""

import os
import shlex
import subprocess
from datetime import UTC, datetime
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shoal.client import Admin, AsyncAdmin, AsyncClient, Client, InvalidRequest, Unavailable
from shoal.common.errors import SetupError
from shoal.common.settings import Settings
from shoal.rpc import tls
from tests.cli.conftest import server, shoal
from tests.cli.processes import up
from tests.harness import Service, free_address, wait_until

pytestmark = pytest.mark.slow

__all__ = ["server", "shoal"]

NAME = "shoal.example"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("tls"), {}
    public, inner, foreign = trustme.CA(), trustme.CA(), trustme.CA()
    leaves = {
        "public": public.create_child_ca().issue_cert(NAME),
        "expired": public.issue_cert(NAME, not_after=datetime(2001, 1, 1, tzinfo=UTC)),
        "inner": inner.issue_cert("shoal"),
        "misnamed": inner.issue_cert("other"),
        "foreign": foreign.issue_cert("shoal"),
    }
    contents = {"public_ca": [public.cert_pem], "inner_ca": [inner.cert_pem]}
    contents["both_cas"] = [inner.cert_pem, foreign.cert_pem]
    for name, leaf in leaves.items():
        contents |= {name: leaf.cert_chain_pems, f"{name}_key": [leaf.private_key_pem]}
    for name, blobs in contents.items():
        paths[name] = folder / f"{name}.pem"
        paths[name].write_bytes(b"".join(each.bytes() for each in blobs))
    return SimpleNamespace(**paths)


def mutual(ca, cert, key):
    return {"cluster_tls_ca": ca, "cluster_tls_cert": cert, "cluster_tls_key": key}


@pytest.fixture(scope="module")
def secure(files, tiny_model):
    settings = mutual(files.inner_ca, files.inner, files.inner_key)
    settings |= {"tls_cert": files.public, "tls_key": files.public_key, "model": tiny_model}
    settings |= {"scheduler_listen": free_address(), "http_listen": free_address()}
    with up(*(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())) as cluster:
        cluster.scheduler_address, cluster.http_address = (
            settings["scheduler_listen"],
            settings["http_listen"],
        )
        yield cluster


def test_the_command_that_up_suggests_works(secure):
    suggested = shlex.split(secure.banner.splitlines()[-1])
    subprocess.run([*suggested, "--max-tokens", "2"], check=True, cwd="/", stdout=subprocess.DEVNULL)


async def test_all_four_clients_are_served(secure, files):
    trust = {"tls_ca": files.public_ca, "tls_name": NAME}
    options = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    with Client(secure.address, **trust) as client, Admin(secure.admin_address, **trust) as admin:
        answer = client.stream("Hello", **options).result()
        assert (len(answer.token_ids), admin.flush_cache().success) == (3, True)
    async with AsyncClient(secure.address, **trust) as client:
        assert (await client.generate("Hello", **options)).token_ids == answer.token_ids
    async with AsyncAdmin(secure.admin_address, **trust) as admin:
        assert [each.state for each in (await admin.get_cluster()).workers] == ["ready"]


def test_variables_and_the_systems_roots_serve_too(secure, files, monkeypatch, server):
    monkeypatch.setenv("SHOAL_TLS_NAME", NAME)
    for variable in ("SHOAL_TLS_CA", "SSL_CERT_FILE"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(files.public_ca))
            with Client(secure.address) as client, Client(server.address, tls=False) as plain:
                assert client.get_model().vocab_size
                assert plain.get_model().name == ""


@pytest.mark.parametrize(
    "command",
    [
        "generate Hello --max-tokens 2 --address {0.address}",
        "chat --max-tokens 2 --address {0.address}",
        "batch - -o - --max-tokens 2 --address {0.address}",
        "bench --requests 1 --output-tokens 2 --address {0.address}",
        "bench --requests 1 --output-tokens 2 --url https://{0.http_address}",
        "health --address {0.admin_address}",
        "admin get-cluster --admin-address {0.admin_address}",
        "top --interval 0.05 --admin-address {0.admin_address}",
    ],
)
def test_every_command_is_served_with_the_flags_and_gets_one_line_without(shoal, secure, files, command):
    words = command.format(secure).split()
    result = shoal(*words, "--tls-ca", files.public_ca, "--tls-name", NAME, stdin='"Hello"\n')
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr
    result = shoal(*words, stdin='"Hello"\n')
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert (
        "certificate verify failed" if "--url" in words else "if it uses TLS, give --tls"
    ) in result.stderr


def test_a_failed_handshake_names_its_cause(secure, files, server):
    for address, trust, cause in (
        (secure.address, {"tls": True, "tls_name": NAME}, "not trusted"),
        (secure.address, {"tls_ca": files.inner_ca, "tls_name": NAME}, "not trusted"),
        (secure.address, {"tls_ca": files.public_ca}, "for another name"),
        (server.address, {"tls_ca": files.public_ca}, "does not use TLS"),
    ):
        with Client(address, **trust) as client, pytest.raises(Unavailable, match=cause):
            client.get_model()


def test_the_scheduler_hears_only_those_with_the_clusters_certificate(secure, files):
    def heard(*pair):
        credentials = grpc.ssl_channel_credentials(*(each.read_bytes() for each in (files.inner_ca, *pair)))
        options = [("grpc.ssl_target_name_override", "shoal")]
        with grpc.secure_channel(secure.scheduler_address, credentials, options) as channel:
            call = health_pb2_grpc.HealthStub(channel).Check.future(health_pb2.HealthCheckRequest())
            return call.code() is grpc.StatusCode.OK

    assert heard(files.inner_key, files.inner)
    assert not heard(files.foreign_key, files.foreign)
    assert not heard()


def test_a_worker_with_no_certificate_or_a_foreign_one_cannot_join(secure, files, tiny_model, tmp_path):
    common = {
        "model": tiny_model,
        "scheduler": secure.scheduler_address,
        "backend": "reference",
        "threads": 1,
    }
    strangers = [
        Service("worker", tmp_path / f"{number}.log", common | settings, {})
        for number, settings in enumerate([{}, mutual(files.both_cas, files.foreign, files.foreign_key)])
    ]
    try:
        wait_until(lambda: all("waiting for the scheduler" in each.log for each in strangers))
        with Admin(secure.admin_address, tls_ca=files.public_ca, tls_name=NAME) as admin:
            assert len(admin.get_cluster().workers) == 1
    finally:
        for each in strangers:
            each.kill()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("up --tls-cert {public}", "it needs --tls-key too"),
        ("up --tls-cert {public} --tls-key {inner_key}", "not a PEM certificate and its unencrypted key"),
        ("up --tls-cert {public}.gone --tls-key {public_key}", "No such file"),
        ("up --tls-cert {expired} --tls-key {expired_key}", "certificate has expired"),
        ("generate x --tls-ca {public_key}", "holds no PEM certificate"),
        ("health --tls-ca {public_ca}.gone", "cannot read the CA file"),
        ("bench --tls --url http://{address}", "the URL begins with https://"),
    ],
)
def test_a_bad_file_gets_one_line(shoal, files, monkeypatch, command, message):
    for name in ("ADDRESS", "LISTEN", "ADMIN_LISTEN", "HTTP_LISTEN"):
        monkeypatch.setenv(f"SHOAL_{name}", free_address())
    result = shoal(*command.format(address=os.environ["SHOAL_ADDRESS"], **vars(files)).split())
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("ca", "cert", "message"),
    [
        ("inner_key", "inner", "not a PEM certificate"),
        ("inner_ca", "foreign", "must be signed by --cluster-tls-ca"),
        ("inner_ca", "misnamed", "not valid for 'shoal'"),
    ],
)
def test_a_service_refuses_a_certificate_that_its_peers_would(files, ca, cert, message):
    settings = Settings(**mutual(*(str(vars(files)[each]) for each in (ca, cert, f"{cert}_key"))))
    with pytest.raises(SetupError, match=message):
        tls.cluster_server_credentials(settings)


def test_tls_cannot_be_both_off_and_configured(files):
    with pytest.raises(InvalidRequest, match="turned off"):
        Client(tls=False, tls_ca=files.public_ca)
