"""What `docker compose config` cannot see: that the image's build context holds what the build needs."""

import re
import tomllib
from pathlib import Path

from einquery_server.settings import Settings

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def test_the_build_context_holds_every_package():
    copies = re.findall(r"^COPY (?:--\S+ )*(.+) \S+$", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)
    copied = {source for sources in copies for source in sources.split()}
    assert copied == set(re.findall(r"^!(.+)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / source).exists() for source in copied)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [project["project"]["readme"], *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    assert {Path(path).parts[0] for path in needed} <= copied


def test_the_image_has_every_extra_that_a_server_or_a_loader_needs():
    installed = re.search(r'pip install .*"/src\[(.+)\]"', (DOCKER / "Dockerfile").read_text())[1].split(",")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(installed) == set(extras) - {"demo", "dev"}


def test_every_variable_is_a_setting():
    named = {name for file in DOCKER.iterdir() for name in re.findall(r"EINQUERY_(\w+)", file.read_text())}
    assert "TOKEN" in named
    assert {name.lower() for name in named} <= set(Settings.model_fields)
