"""How Sateen holds up as the work grows: one server, in async mode."""

import argparse
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import checkpoints
import growth
import options
import sizes
import tenfold


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "sizes": sizes.run,
        "growth": growth.run,
        "tenfold": tenfold.run,
        "checkpoints": lambda: checkpoints.run(arguments.disk),
        "options": options.run,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder for checkpoints")
    arguments: argparse.Namespace = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    failed = []
    for name in arguments.parts or parts:
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
