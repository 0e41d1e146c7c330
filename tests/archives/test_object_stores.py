"""Stores behind S3, Google's and HTTPS addresses, all of which are served on loopback by the tests themselves.

The server is a process of its own, so that its environment holds only dummy credentials and these endpoints.
"""

import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import pytest
import xarray as xr

import einquery
from einquery import Error
from support.object_store import KEY_ID, SECRET, ObjectStore
from support.servers import settings
from support.stores import reads, weather, write_store

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
WEATHER = weather(days=120, lats=30, lons=40)
TOTAL = pytest.approx(WEATHER.rain.sum().item())
SUM, CHUNK = "SELECT sum(rain) FROM t", "/bucket/data/a.zarr/rain/c/2/0/0"


class Cloud(NamedTuple):
    s3: ObjectStore
    https: ObjectStore
    db: einquery.Client
    log: object


@pytest.fixture(scope="module")
def running(tmp_path_factory, authority):
    root, tls = tmp_path_factory.mktemp("cloud"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authority / "cert.pem", authority / "key.pem")
    data, log = root / "bucket/data", root / "log"
    write_store(data / "a.zarr", WEATHER, time=30)
    shutil.copytree(data / "a.zarr", root / "bucket/data-private/a.zarr")
    WEATHER.chunk(time=30).to_zarr(data / "two.zarr", zarr_format=2)
    WEATHER.to_zarr(data / "shards.zarr", encoding={"rain": {"chunks": (10, 30, 40), "shards": (60, 30, 40)}})
    WEATHER.to_netcdf(data / "classic.cdf", format="NETCDF3_64BIT", unlimited_dims=["time"])
    for month, part in WEATHER.groupby("time.month"):
        part.to_netcdf(data / f"{month}.nc", encoding={"rain": {"zlib": True, "chunksizes": (10, 30, 40)}})
    with ObjectStore(root) as s3, ObjectStore(root, tls) as https, log.open("wb") as output:
        env = {name: value for name, value in s3.environment(os.environ).items() if not name.startswith("EINQUERY_")}
        prefixes = f"s3://bucket/data,gs://bucket/data/,{https.url}/bucket/data"
        flags = ["--read-dirs", prefixes, "--idle-timeout-s", "3", "--log-level", "debug", "--log-format", "text"]
        command = [sys.executable, "-m", "einquery_server", "serve", "--database", ":memory:", "--device", "cpu"]
        env["TENSORSTORE_CA_BUNDLE"] = str(authority / "ca.pem")
        with subprocess.Popen(
            [*command, "--port", "0", "--flight-port", "0", *flags], env=env, stdout=output, stderr=output
        ) as process:
            try:
                with einquery.connect(_address(process, log), progress=False) as db:
                    yield Cloud(s3, https, db, log)
            finally:
                process.terminate()


def _address(process, log):
    while "grpc://" not in (text := log.read_text()):
        assert process.poll() is None, text
        time.sleep(0.05)
    return "grpc://" + text.split("grpc://")[1].split()[0].rstrip(",.")


@pytest.fixture
def cloud(running):
    running.s3.requests.clear(), running.https.requests.clear()
    yield running
    running.s3.fault = running.https.fault = lambda method, path: None
    running.db.sql("DROP TABLE IF EXISTS t")
    assert KEY_ID not in running.log.read_text() and SECRET not in running.log.read_text()


@pytest.mark.parametrize(
    ("scheme", "name"),
    [("s3", name) for name in ("a.zarr", "two.zarr", "shards.zarr", "classic.cdf", "*.nc")]
    + [("gs", "a.zarr"), ("gs", "?.nc"), ("https", "two.zarr"), ("https", "shards.zarr"), ("https", "classic.cdf")],
)
def test_only_the_wanted_bytes_are_fetched(cloud, scheme, name):
    store = cloud.https if scheme == "https" else cloud.s3
    cloud.db.attach("t", f"{store.url + '/' if scheme == 'https' else scheme + '://'}bucket/data/{name}")
    assert sum(sent for _, _, sent, _ in store.requests) < WEATHER.nbytes / 4
    assert not store.fetched("/rain/c") and not store.fetched("/rain/0")
    assert {KEY_ID in (signature or "") for *_, signature in store.requests} == {scheme == "s3"}
    store.requests.clear()
    assert cloud.db.sql(f"{SUM} WHERE time < '2020-01-09'").to_numpy() == pytest.approx(WEATHER.rain[:8].sum().item())
    assert name == "classic.cdf" or sum(sent for _, _, sent, _ in store.requests) < WEATHER.rain.nbytes / 3
    xr.testing.assert_equal(cloud.db.sql("FROM t").to_xarray(value=list(WEATHER)), WEATHER)


def test_a_changed_or_missing_object_is_noticed(cloud):
    write_store(folder := cloud.s3.root / "bucket/data/changing.zarr", WEATHER, time=30)
    cloud.db.attach("t", "s3://bucket/data/changing.zarr/")
    assert cloud.db.sql(SUM).to_numpy() == TOTAL
    shutil.copy(folder / "rain/c/0/0/0", folder / "rain/c/1/0/0"), (folder / "rain/c/3/0/0").unlink()
    result, rain = cloud.db.sql(SUM), WEATHER.rain.values
    assert result.to_numpy() == pytest.approx(2 * rain[:30].sum() + rain[60:90].sum())
    assert reads(result.stats, "fetched") == {"rain": 2}


def test_slow_chunks_are_fetched_side_by_side(cloud):
    cloud.db.attach("t", "s3://bucket/data/a.zarr")
    together = threading.Barrier(4)
    cloud.s3.fault = lambda method, path: together.wait(2) if method == "GET" else None
    assert cloud.db.sql(SUM).to_numpy() == TOTAL and not together.broken


@pytest.mark.parametrize("fault", [(503, {}), (500, {}), "cut"], ids=str)
def test_a_passing_failure_is_tried_again(cloud, fault):
    cloud.db.attach("t", "s3://bucket/data/a.zarr")
    faults = [fault]
    cloud.s3.fault = lambda method, path: faults.pop() if faults and (method, path) == ("GET", CHUNK) else None
    assert cloud.db.sql(SUM).to_numpy() == TOTAL and not faults


@pytest.mark.parametrize(
    ("method", "status", "route", "reason"),
    [
        ("GET", 403, "auto", "access was refused"),
        ("HEAD", 403, "never", "access was refused"),
        ("GET", 503, "never", "its server failed"),
        ("GET", 307, "auto", "redirect"),
    ],
)
def test_an_unreachable_chunk_is_named_and_no_credential_is(cloud, method, status, route, reason):
    cloud.db.attach("t", "s3://bucket/data/a.zarr")
    elsewhere = {"Location": cloud.s3.url + CHUNK.replace("data", "data-private")}
    cloud.s3.fault = lambda *asked: (status, elsewhere) if asked == (method, CHUNK) else None
    with pytest.raises(Error, match=rf"chunk \[60:90, 0:30, 0:40\] of 'rain' in s3:/{CHUNK}: .*{reason}") as caught:
        cloud.db.sql(SUM, route=route)
    assert caught.value.code == "io_error" and "dummy" not in caught.value.message
    assert not [path for _, path, _, _ in cloud.s3.requests if "private" in path]


def test_https_follows_no_redirect_and_needs_consolidated_metadata(cloud):
    with pytest.raises(Error, match="needs consolidated metadata"):
        cloud.db.attach("t", f"{cloud.https.url}/bucket/data/a.zarr")
    cloud.https.fault = lambda method, path: (302, {"Location": cloud.https.url + path.replace("data", "data-private")})
    with pytest.raises(Error, match="redirects are not followed"):
        cloud.db.attach("t", f"{cloud.https.url}/bucket/data/a.zarr")
    assert not [path for _, path, _, _ in cloud.https.requests if "private" in path]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"timeout_s": 0.3}, "timed out"), ({"timeout_s": 0.3, "route": "never"}, "timed out"), ({}, "did not arrive")],
)
def test_a_stalled_reply_ends_with_the_request_or_by_itself(cloud, options, message):
    cloud.db.attach("t", "s3://bucket/data/a.zarr")
    released = threading.Event()
    cloud.s3.fault = lambda *asked: released.wait(30) if asked == ("GET", CHUNK) else None
    with pytest.raises(Error, match=message):
        cloud.db.sql(SUM, **options)
    released.set()
    assert cloud.db.sql(SUM).to_numpy() == TOTAL


def test_a_location_outside_the_prefixes_is_refused_before_any_request(cloud):
    inside = f"{cloud.https.url}/bucket/data"
    others = [
        "s3://bucket/data-private/a.zarr",
        "s3://bucket/data/../data-private/a.zarr",
        "s3://other/data",
        "s3://bucket/dat*/1.nc",
    ]
    for location in [
        *others,
        f"{inside}/%2e%2e/data-private/a.zarr",
        f"{inside}/%252e%252e/x",
        f"{cloud.s3.url}/bucket/data",
    ]:
        with pytest.raises(Error, match="--read-dirs"):
            cloud.db.attach("t", location)
    for location in (f"s3://{KEY_ID}:{SECRET}@bucket/data", f"{inside}/two.zarr?token={SECRET}"):
        with pytest.raises(Error, match="credentials come from the server's environment") as caught:
            cloud.db.attach("t", location)
        assert SECRET not in caught.value.message
    assert not cloud.s3.requests and not cloud.https.requests
    with pytest.raises(ValueError, match="must start s3://"):
        settings(read_dirs=[cloud.s3.url])
