"""Python's half of python.rs. For each line of input, it trains a second and prints its rate."""

import itertools
import sys
import time

import numpy as np

import sateen


def main(dim: int) -> None:
    gradients = np.fromfile("gradients", np.float32).reshape(-1, dim)
    batches = np.fromfile("ids", np.int64).reshape(-1, len(gradients))
    for _ in sys.stdin:
        with sateen.connect() as job:
            table = job.table("sparse", dim, "sparse", init="normal")
            first, start = job.current_step, time.perf_counter()
            for ids in itertools.cycle(batches):
                table.pull(ids)
                table.push(ids, gradients)
                job.step()
                if (seconds := time.perf_counter() - start) >= 1:
                    break
            print((job.current_step - first) / seconds, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
