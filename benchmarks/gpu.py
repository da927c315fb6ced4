"""Times Atoll on a GPU beside PyTorch: its kernels alone, and then the calls that users make."""

import itertools
import subprocess
import sys

import results
from run import ALLREDUCE_TARGETS, HERE, ROUND_TARGETS, measure


def main() -> None:
    print("The two passes of a round, on 1B parameters\n", flush=True)
    subprocess.run(
        ["kernels_bench", "gpu", "1b", "float32", "1", "int8", "int4", "topk", "bf16", "none"],
        check=True,
    )
    subprocess.run([sys.executable, HERE / "kernels/torch_recipe.py"], check=True)

    rows = []
    for size, compression in itertools.product((1, 2), ROUND_TARGETS):
        [row] = measure(size, "diloco_round.py", "cuda", compression, "recipe")
        rows.append((str(size), "round, 124M", compression, row))
    for row in measure(2, "allreduce.py", "cuda", *ALLREDUCE_TARGETS):
        rows.append(("2", f"all-reduce, {results.size(row.payload_bytes)}", row.case, row))
    table = [[peers, call, case, *row.ratio()] for peers, call, case, row in rows]
    header = ["peers", "call", "case", "Atoll", "PyTorch", "ratio"]
    results.print_table("CUDA tensors", header, table, ["PyTorch goes through Gloo."])


if __name__ == "__main__":
    main()
