"""Check that the host has, at fitting versions, the packages that an installed bundle relies on it for."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import metadata

try:
    from packaging.requirements import Requirement
except ImportError:  # The installer runs pip, so pip's copy is always there.
    from pip._vendor.packaging.requirements import Requirement  # type: ignore[assignment]


def unmet(site: str) -> Iterator[str]:
    """One sentence for each requirement of the packages in `site` that this interpreter does not meet."""
    needs = [("the GPU backend", Requirement("cuda-bindings>=13"))]
    for package in metadata.distributions(path=[site]):
        needs += [(package.name, Requirement(text)) for text in package.requires or []]
    for user, need in needs:
        if need.marker and not need.marker.evaluate({"extra": ""}):
            continue
        try:
            version = metadata.version(need.name)
        except metadata.PackageNotFoundError:
            yield f"{user} needs {need.name}{need.specifier}, which is missing"
            continue
        if not need.specifier.contains(version, prereleases=True):
            yield f"{user} needs {need.name}{need.specifier}, and the host has {version}"


if __name__ == "__main__":
    if problems := list(unmet(sys.argv[1])):
        sys.exit("\n".join([*problems, "Build the bundle again with a --host-packages list that leaves these out."]))
