"""Times Atoll on a GPU beside PyTorch: its kernels alone, and then the calls that users make."""

import subprocess
import sys

import results
from run import ALLREDUCE_TARGETS, HERE, ROUND_TARGETS, measure


def main() -> None:
    print("The two passes of a round, on 1B parameters\n", flush=True)
    subprocess.run(
        ["kernels_bench", "gpu", "1b", "float32", "1", "int8", "bf16", "none"], check=True
    )
    subprocess.run([sys.executable, HERE / "kernels/torch_recipe.py"], check=True)

    table = []
    for compression, target in ROUND_TARGETS.items():
        [row] = measure(2, "diloco_round.py", "cuda", compression, "recipe")
        table.append(["round", "124M", compression, *row.timing(target)])
    for row in measure(2, "allreduce.py", "cuda", *ALLREDUCE_TARGETS):
        size = row.payload_bytes
        table.append(
            ["all-reduce", results.size(size), row.case, *row.timing(ALLREDUCE_TARGETS[size])]
        )
    header = ["call", "size", "case", "Atoll", "PyTorch", "ratio", "target"]
    notes = ["PyTorch goes through Gloo. The targets are those for the CPU."]
    results.print_table("Two peers with CUDA tensors", header, table, notes)


if __name__ == "__main__":
    main()
