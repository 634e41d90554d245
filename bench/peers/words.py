"""Chooses benchmarks by the words of the command line, and runs them."""

import argparse
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path


def parser(description: str | None, *, disk: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if disk:
        parser.add_argument("--disk", type=Path, default=Path(), help="a folder for checkpoints")
    return parser


def parse(parser: argparse.ArgumentParser, **choices: Collection[str]) -> argparse.Namespace:
    """Each keyword gets those of its choices that the command line names, or else all of them."""
    known = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in choices.items())
    parser.add_argument("words", nargs="*", help=f"{known}; by default all of each kind")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.words).difference(*choices.values()):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; there are {known}")
    for kind, names in choices.items():
        setattr(arguments, kind, [it for it in arguments.words if it in names] or list(names))
    return arguments


def run(parts: Mapping[str, Callable[[], None]], names: list[str]) -> None:
    """A failure leaves the other parts to run."""
    failed = []
    for name in names:
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
