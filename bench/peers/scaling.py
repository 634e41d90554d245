"""How Sateen holds up as the work grows: one server, in async mode."""

from collections.abc import Callable

import checkpoints
import growth
import options
import sizes
import tenfold
import words


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "sizes": sizes.run,
        "growth": growth.run,
        "tenfold": lambda: tenfold.run(arguments.disk),
        "checkpoints": lambda: checkpoints.run(arguments.disk),
        "options": options.run,
    }
    arguments = words.parse(words.parser(__doc__, disk=True), parts=parts)
    words.run(parts, arguments.parts)


if __name__ == "__main__":
    main()
