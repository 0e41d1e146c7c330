"""`serve`, `demo` and `kernels`, and what all commands share."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from einquery_server.cli import COMMANDS, main
from einquery_server.cli.launch import local_server
from einquery_server.settings import Settings

ROOT = Path(__file__).parents[2]


def test_help_imports_no_heavy_library():
    code = "import sys, einquery_server.cli as cli; cli.main(['--version']); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.startswith("einquery ")
    assert not {"numpy", "duckdb", "pyarrow", "pydantic", "fastapi"} & set(out.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    out = capsys.readouterr().out
    assert out.startswith(f"usage: einquery {command}")
    if command == "serve":
        assert all(f"--{name.replace('_', '-')}" in out for name in Settings.model_fields)


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--port", "eighty"], {}, "--port (EINQUERY_PORT)"),
        ([], {"EINQUERY_DEVICE": "tpu"}, "'tpu'"),
        (["--device", "npu"], {"EINQUERY_DEVICE": "cpu"}, "'npu'"),
        (["--host-memory", "lots"], {}, "--host-memory"),
        (["--token", "secret words"], {}, "no spaces"),
    ],
)
def test_serve_refuses_a_bad_setting(flags, variables, cause, capsys, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", *flags]) == 1
    error = capsys.readouterr().err
    assert cause in error
    assert "secret" not in error


def test_serve_reports_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = ["serve", "--database", ":memory:", "--device", "cpu", "--port", port, "--flight-port", "0"]
        done = subprocess.run([sys.executable, "-m", "einquery_server", *command], capture_output=True, text=True)
    assert done.returncode == 1
    assert port in done.stderr
    assert "Traceback" not in done.stderr


def test_serve_takes_flags_and_passes_the_image_health_check():
    def health_check(port):
        command = [sys.executable, ROOT / "docker" / "healthcheck.py"]
        return subprocess.run(command, env={"EINQUERY_PORT": str(port)}, capture_output=True).returncode

    with local_server("--device", "cpu", "--token", "sesame") as server:
        assert httpx.get(f"{server.http_url}/v1/tables", trust_env=False).status_code == 401
        assert health_check(server.port) == 0
    assert server.process.returncode == 0


def test_demo_on_real_digits(device, capsys):
    assert main(["demo", "--images", "400", "--device", device]) == 0
    out = capsys.readouterr().out
    assert "400 handwritten digits" in out
    assert "(400,8,8):(64,8,1)" in out
    assert re.search(rf"einquery on {device}, warm", out)
    assert float(re.search(r"same class for ([\d.]+)%", out)[1]) > 95
    assert "The answers match." in out


def test_demo_says_when_its_data_is_generated(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    monkeypatch.setenv("EINQUERY_TOKEN", "meant-for-another-server")
    assert main(["demo", "--images", "40", "--device", "cpu"]) == 0
    assert "40 generated 8x8 images" in capsys.readouterr().out


def test_kernels_build_refuses_an_unknown_architecture(capsys):
    assert main(["kernels", "build", "--arch", "hopper"]) == 1
    assert "sm_90a" in capsys.readouterr().err
