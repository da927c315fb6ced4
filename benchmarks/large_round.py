"""One peer of the large-model benchmark: large_round.py SCRATCH PARAMETERS DTYPE FRAGMENTS OVERLAP.

No rival fits beside a billion parameters, so the comparison is with a smaller model.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

import atoll.torch
import harness
import results

TENSORS = 148
SYNCS = 4


def main() -> None:
    scratch, dtype = Path(sys.argv[1]), getattr(torch, sys.argv[3])
    parameters, fragments, overlap = map(int, (sys.argv[2], *sys.argv[4:]))
    model = nn.ParameterList(
        torch.zeros(parameters // TENSORS, dtype=dtype) for _ in range(TENSORS)
    )
    inner = torch.optim.SGD(model.parameters(), lr=0.0)
    times = []
    with harness.connect(scratch) as group:
        before = harness.reset_peak()
        options = {"sync_every": fragments, "fragments": fragments, "overlap": overlap}
        with atoll.torch.DiLoCo(model, inner, outer_warmup=0, grace=None, **options) as run:  # type: ignore[arg-type]
            for _ in range(SYNCS):
                for parameter in model:
                    parameter.add_(0.25 * (group.rank + 1))
                group.barrier()
                start = time.perf_counter()
                for _ in range(fragments):
                    inner.step()
                times.append(harness.largest(time.perf_counter() - start))
        growth = int(harness.largest(harness.peak_resident_bytes() - before))
        fingerprint = int(run.fingerprint[:8], 16)
        if harness.largest(fingerprint) != fingerprint or not all(p.min() > 1 for p in model):
            sys.exit("the peers do not hold the same trained model")
        if group.rank == 0:
            figure = results.Figure(statistics.median(times[1:]), growth)
            results.save([results.Row("", 4 * parameters, figure, figure)], scratch)


if __name__ == "__main__":
    main()
