"""Builds the wheel with maturin, after putting the `sateen` binary where maturin packs it.

It is the real binary and not an entry point, because a job starts it for each container.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin

HERE = Path(__file__).resolve().parent


class UnsupportedOperation(Exception):
    """The name that PEP 517 gives it."""


@contextmanager
def _binary_in_place() -> Iterator[None]:
    cargo = shutil.which("cargo")
    if cargo is None:
        raise SystemExit("building Sateen needs Rust 1.95 or later, with `cargo` on the PATH")
    build = [cargo, "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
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


def build_wheel(*arguments: Any, **named: Any) -> str:
    with _binary_in_place():
        return str(maturin.build_wheel(*arguments, **named))


def build_editable(*arguments: Any, **named: Any) -> str:
    with _binary_in_place():
        return str(maturin.build_editable(*arguments, **named))


def build_sdist(*arguments: Any, **named: Any) -> str:
    raise UnsupportedOperation("the wheel needs the whole checkout; run `pip wheel host/python`")
