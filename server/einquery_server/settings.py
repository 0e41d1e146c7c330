"""The server's settings. Each is also an environment variable: `device` is `EINQUERY_DEVICE`."""

from __future__ import annotations

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, TypeAdapter, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from einquery_kernels.host import CORES, MEMORY

MiB = 1 << 20
GiB = 1 << 30


def _parse_size(value: Any) -> Any:
    return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Size = Annotated[int, BeforeValidator(_parse_size), Field(gt=0)]  # bytes, or text such as "40GB" or "512MiB"
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="EINQUERY_", env_ignore_empty=True, extra="forbid", frozen=True, hide_input_in_errors=True
    )

    database: str = Field("einquery.duckdb", description="The DuckDB file, or :memory:")
    host: str = Field("127.0.0.1", description="The address that both ports listen on")
    port: Port = Field(8000, description="The HTTP port; 0 picks a free one")
    flight_port: Port = Field(8815, description="The Arrow Flight port; 0 picks a free one")

    device: str = Field("auto", description="auto, cpu, or cuda:0[,cuda:1...]")
    kernel_dir: Path | None = Field(None, description="A folder of built kernels")
    memory: Size = Field(MEMORY, description="The memory that the whole server keeps within")
    device_memory: Size | None = Field(None, description="The budget for tensors on each GPU")
    host_memory: Size | None = Field(None, description="The budget for tensors on the host")
    duckdb_memory: Size | None = Field(None, description="The most memory that DuckDB uses before it spills to disk")
    duckdb_threads: Count | None = Field(None, description="The threads that DuckDB runs queries on")
    tuning: str = Field("on", description="on, off, or the name of a kernel variant to pin")
    block_size: Count | None = Field(None, description="Cut every mode into blocks of this size, unless a request says")

    cluster: str | None = Field(None, description="local, or a Dask scheduler: tcp://HOST:PORT or tls://HOST:PORT")
    cluster_tls_ca: Path | None = Field(None, description="The PEM certificates that a tls:// cluster is trusted by")
    cluster_tls_cert: Path | None = Field(None, description="The PEM certificate that the server shows the cluster")
    cluster_tls_key: Path | None = Field(None, description="That certificate's PEM private key")

    token: SecretStr | None = Field(None, description="The bearer token that allows everything")
    read_token: SecretStr | None = Field(None, description="A second token, which allows only reading")
    allow_unauthenticated: bool = Field(False, description="Listen beyond loopback even with no token")
    allowed_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split_commas)] = Field(
        [], description="Host names, besides localhost and addresses, that a server with no token answers to"
    )
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for TLS on both ports")
    tls_key: Path | None = Field(None, description="The certificate's PEM private key")
    read_dirs: Annotated[list[Path | str], NoDecode, BeforeValidator(_split_commas)] = Field(
        [], description="Folders that SQL may read data files from, and folders or URLs that may be attached"
    )

    workers: Count = Field(max(8, min(32, CORES)), description="Requests that run at once")
    max_queue: int = Field(256, ge=0, description="Requests that may wait for a worker")
    timeout_s: Seconds | None = Field(None, description="The longest that a query may take, in seconds")
    idle_timeout_s: Seconds = Field(60, description="How long a stalled upload or download keeps its worker")
    drain_s: float = Field(20, ge=0, description="How long running requests get to finish at shutdown")

    max_sessions: Count = Field(256, description="Sessions that may be open at once")
    session_timeout_s: Seconds = Field(3600, description="How long a session may be idle before it is ended")
    lock_timeout_s: Seconds = Field(10, description="How long a session's transaction may keep a writer waiting")

    max_sql_bytes: Size = Field(16 * MiB, description="The longest SQL text")
    max_sql_depth: Count = Field(1000, description="The deepest nesting of SQL")
    max_einsum_operands: Count = Field(32768, description="The most operands of one einsum")
    max_inline_cells: Count = Field(1 << 28, description="The most cells in the arrays sent with one einsum")
    max_request_bytes: Size = Field(64 * MiB, description="The largest JSON request body")
    max_upload_bytes: Size = Field(64 * GiB, description="The largest upload, as sent and once decompressed")
    max_json_bytes: Size = Field(256 * MiB, description="The largest JSON result")
    max_dense_bytes: Size = Field(16 * GiB, description="The largest dense array that a request may make")

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level logged")
    log_format: Literal["auto", "json", "text"] = Field("auto", description="auto is text on a terminal, else JSON")

    @property
    def batch_bytes(self) -> int:
        """About the size of a batch of rows. Every running request may hold several, and reserves none of them."""
        return self.memory // 256

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu(,cpu)*|cuda:\d+(,cuda:\d+)*", device):
            raise ValueError(f"device is {device!r}; it must be auto, cpu, or cuda:0[,cuda:1...]")
        return device

    @field_validator("read_dirs")
    @classmethod
    def _check_read_dirs(cls, given: list[Path | str]) -> list[Path | str]:
        """A folder becomes a Path, and a URL stays text."""
        urls = [each for each in given if isinstance(each, str) and "://" in each]
        if not all(re.fullmatch(r"(s3|gs|https)://[^/@?#\s]+(/[^?#]*)?", url) for url in urls):
            raise ValueError("a URL in --read-dirs must start s3://, gs:// or https://, and have no user or query")
        return [each if each in urls else Path(each) for each in given]

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.cluster is not None and not re.fullmatch(r"local|(tcp|tls)://[^\s/]+:\d+", self.cluster):
            raise ValueError(f"cluster is {self.cluster!r}; it must be local, tcp://HOST:PORT or tls://HOST:PORT")
        files = self.cluster_tls_ca, self.cluster_tls_cert, self.cluster_tls_key
        if any(files) and not (all(files[:2]) and (self.cluster or "").startswith("tls://")):
            raise ValueError("cluster TLS needs --cluster tls://HOST:PORT, --cluster-tls-ca and --cluster-tls-cert")
        return self

    @field_validator("token", "read_token")
    @classmethod
    def _check_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch(r"[!-~]+", token.get_secret_value()):
            raise ValueError("a token must be printable ASCII with no spaces, and not empty")
        return token

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if self.token is None and self.read_token is not None:
            raise ValueError("--read-token needs --token as well, or anyone could write")
        if self.token is not None and self.token == self.read_token:
            raise ValueError("--read-token must differ from --token")
        if self.token is None and not self.allow_unauthenticated and not is_loopback(self.host):
            raise ValueError(
                f"refusing to listen on {self.host} with no token: set --token (EINQUERY_TOKEN), "
                "or pass --allow-unauthenticated to let anyone who can reach the ports in"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
