"""Builds the wheel with maturin, after putting the `sateen` binary where maturin packs it.

It is the real binary and not an entry point, because a job starts it for each container.
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin

HERE = Path(__file__).resolve().parent

Settings = dict[str, Any] | None


class UnsupportedOperation(Exception):
    """The name that PEP 517 gives it."""


def _profile(settings: Settings) -> str:
    """The binary is built with the profile that maturin is given for the library."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--profile", default="release")
    return str(parser.parse_known_args(maturin.get_maturin_pep517_args(settings))[0].profile)


@contextmanager
def _binary_in_place(profile: str) -> Iterator[None]:
    cargo = shutil.which("cargo")
    if cargo is None:
        raise SystemExit("building Sateen needs Rust 1.95 or later, with `cargo` on the PATH")
    build = [cargo, "build", "--locked", "--message-format=json-render-diagnostics"]
    build += ["--profile", profile, "--bin", "sateen"]
    messages = subprocess.run(build, cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
    (binary,) = filter(
        None, (json.loads(it).get("executable") for it in messages.stdout.splitlines())
    )
    scripts = HERE / "wheel-data" / "scripts"
    scripts.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy(binary, scripts)
        yield
    finally:
        shutil.rmtree(scripts.parent)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _binary_in_place(_profile(config_settings)):
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _binary_in_place(_profile(config_settings)):
        return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))


def build_sdist(*arguments: Any, **named: Any) -> str:
    raise UnsupportedOperation("the wheel needs the whole checkout; run `pip wheel host/python`")
