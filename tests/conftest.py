"""Real servers that the whole session shares, with clients for them. Their databases are emptied between modules.

server, db, http                    on the CPU
device, device_server, device_db    each test runs on the CPU, and again on cuda:0 under the `gpu` mark
"""

import os

import pytest

import einquery
from einquery_kernels.cuda import stand_in
from support.servers import clear, http_client, start


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the soak and the random tests at full length")
    parser.addoption("--soak-seconds", type=float, help="run the soak for this long")
    parser.addoption("--gpu-arch", choices=stand_in.ARCHITECTURES, help="hold the GPU to the limits of such a card")


def pytest_configure(config):
    if arch := config.getoption("--gpu-arch"):
        os.environ[stand_in.VARIABLE] = arch


@pytest.fixture(scope="session")
def servers():
    """The server on a device, started when it is first asked for."""
    running = {}

    def on(device):
        if device not in running:
            running[device] = start(device=device)
        return running[device]

    yield on
    for each in running.values():
        each.stop()


@pytest.fixture(scope="module")
def server(servers):
    yield servers("cpu")
    clear(servers("cpu"))


@pytest.fixture(scope="module")
def db(server):
    with einquery.connect(server.flight_url, progress=False) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with http_client(server) as client:
        yield client


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    if request.param != "cpu":
        from einquery_kernels.backend import DeviceUnavailable
        from einquery_kernels.cuda import device_count

        try:
            if not device_count():
                pytest.skip("needs an NVIDIA GPU: none was found")
        except DeviceUnavailable as error:
            pytest.skip(f"needs an NVIDIA GPU: {error}")
    return request.param


@pytest.fixture(scope="module")
def device_server(servers, device):
    yield servers(device)
    clear(servers(device))


@pytest.fixture(scope="module")
def device_db(device_server):
    with einquery.connect(device_server.flight_url, progress=False) as client:
        yield client


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A folder with ca.pem, and the cert.pem and key.pem that it issued to 127.0.0.1."""
    made, folder = pytest.importorskip("trustme").CA(), tmp_path_factory.mktemp("tls")
    issued = made.issue_cert("127.0.0.1")
    made.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder
