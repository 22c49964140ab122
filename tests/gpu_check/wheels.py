"""`make gpu-wheels`: downloads the packages that a GPU machine often lacks, as wheels small enough to carry there.

Each is the release that is installed here, so it is one that the tests have passed with.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".gpu-wheels"
# datasets also needs pandas and pyarrow. They are over 60 MiB together, so the machine must have its own.
PACKAGES = [
    "bitsandbytes",
    "trl",
    "datasets",
    "dill",
    "multiprocess",
    "xxhash",
    "filelock",
    "webencodings",
    "pebble",
    "pydantic",
    "pydantic-core",
    "annotated-types",
    "typing-inspection",
]
# pip takes each of these literally, so every version of the C library has to be named.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def download(folder, python_version):
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
    ]
    command += ["--only-binary=:all:", f"--python-version={python_version}", f"--dest={folder}"]
    command += [f"--platform={name}" for name in _PLATFORMS]
    if subprocess.run(
        [*command, *(f"{name}=={metadata.version(name)}" for name in PACKAGES)], check=False
    ).returncode:
        sys.exit(
            "pip could not download the wheels. Run `make gpu-wheels` on a machine that has a network."
        )


def trim(wheel, target, cuda):
    """Copies a wheel without bitsandbytes' libraries for other versions of CUDA and other makes of GPU."""
    with zipfile.ZipFile(wheel) as source:
        libraries = {
            name for name in source.namelist() if name.startswith("bitsandbytes/libbitsandbytes_")
        }
        needed = {
            f"bitsandbytes/libbitsandbytes_{kind}.so"
            for kind in ("cpu", "cuda" + cuda.replace(".", ""))
        }
        if libraries and not needed <= libraries:
            digits = sorted(
                Path(name).stem.partition("_cuda")[2] for name in libraries if "_cuda" in name
            )
            known = ", ".join(f"{version[:-1]}.{version[-1]}" for version in digits)
            sys.exit(
                f"{wheel.name} has no library for CUDA {cuda}. Set GPU_CUDA to one of {known}."
            )
        dropped = libraries - needed
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as trimmed:
            for entry in source.infolist():
                if entry.filename.endswith(".dist-info/RECORD"):
                    lines = source.read(entry).decode().splitlines(keepends=True)
                    trimmed.writestr(
                        entry,
                        "".join(line for line in lines if line.partition(",")[0] not in dropped),
                    )
                elif entry.filename not in dropped:
                    trimmed.writestr(entry, source.read(entry))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="make gpu-wheels", description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    parser.add_argument(
        "--cuda", default="13.0", help="what `torch.version.cuda` says on the GPU machine"
    )
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as downloads, tempfile.TemporaryDirectory() as trimmed:
        download(downloads, args.python_version)
        for wheel in Path(downloads).iterdir():
            trim(wheel, Path(trimmed, wheel.name), args.cuda)
        args.folder.mkdir(parents=True, exist_ok=True)
        for wheel in sorted(Path(trimmed).iterdir()):
            for earlier in args.folder.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
                earlier.unlink()
            (args.folder / wheel.name).write_bytes(wheel.read_bytes())
    size = sum(wheel.stat().st_size for wheel in args.folder.glob("*.whl")) / 2**20
    print(
        f"{args.folder} holds {size:.1f} MiB of wheels for Python {args.python_version} and CUDA {args.cuda}."
    )


if __name__ == "__main__":
    main()
