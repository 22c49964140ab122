"""Unpacks the wheels of `make gpu-wheels` that this Python lacks into a folder for PYTHONPATH. Nothing is installed."""

import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

_LOWEST = {
    "filelock": "3.30"
}  # torch brings it along, but may bring one without the lease that locks a run's folder.


def unpack(folder, target):
    """Returns the names of the packages supplied, and a sentence for each wheel that cannot be used."""
    usable_tags, wheels, notes = set(sys_tags()), {}, []
    for wheel in sorted(folder.glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if _is_installed(name):
            continue
        if tags & usable_tags:
            wheels[name] = wheel
        else:
            notes.append(
                f"{wheel.name} is for another Python. Run `make gpu-wheels` with GPU_PYTHON set to this one."
            )

    # A package that is found but cannot be imported would fail the tests that its absence only skips.
    while lacking := {
        name: needs for name, wheel in wheels.items() if (needs := _unmet_needs(wheel, wheels))
    }:
        for name, needs in lacking.items():
            notes.append(
                f"{name} is left out, since it needs {', '.join(needs)}. Put their wheels in {folder}."
            )
            del wheels[name]
    for wheel in wheels.values():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    return list(wheels), notes


def _is_installed(name):
    return any(
        Version(each.version) >= Version(_LOWEST.get(name, "0"))
        for each in metadata.distributions(name=name)
    )


def _unmet_needs(wheel, supplied):
    with zipfile.ZipFile(wheel) as archive:
        (details,) = (
            path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info")
        )
        requirements = map(Requirement, metadata.PathDistribution(details).requires or [])
    needs = [
        canonicalize_name(r.name)
        for r in requirements
        if r.marker is None or r.marker.evaluate({"extra": ""})
    ]
    return [name for name in needs if name not in supplied and not _is_installed(name)]
