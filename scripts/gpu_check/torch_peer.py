"""PyTorch's side of the timings. It answers requests as `tests/gpu-timer` does."""

import importlib
import json
import sys
import time
from collections.abc import Callable

from .jobs import Job

# PyTorch is no dependency of the project's, so the type checker does not have it.
torch = importlib.import_module("torch")


def prepare(job: Job, device: str) -> Callable[[], object]:
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[job.data_type]
    x = torch.empty(job.rows, job.cols, dtype=dtype, device=device).uniform_(-1, 1)
    out, totals = torch.empty_like(x), x.new_empty(job.rows)
    match job.kind:
        case "launch":
            return lambda: torch.neg(x, out=out)
        case "matmul":
            weights = x.new_empty(job.cols, job.cols).uniform_(-1, 1).T
            return lambda: torch.mm(x, weights, out=out)
        case "add":
            y = x.clone()
            return lambda: torch.add(x, y, out=out)
        case "map":
            return lambda: torch.clamp_min(x, 0, out=out)
        case "map-by-column":
            bias = x[0].clone()
            return lambda: torch.add(x, bias, out=out)
        case "sum":
            return lambda: torch.sum(x, 1, out=totals)
        case "max":
            return lambda: torch.amax(x, 1, out=totals)
        case "squares":
            return lambda: torch.linalg.vector_norm(x, dim=1, out=totals)
        case "upload":
            values = x.cpu()
            return lambda: out.copy_(values)
        case "download":
            values = x.to("cpu", copy=True)
            return lambda: values.copy_(x)
        case "upload-pinned":
            pinned = x.cpu().pin_memory() if device == "cuda" else x
            return lambda: out.copy_(pinned, non_blocking=True)
        case "allocating-loop":
            return lambda: (x + x).sum(1)
    raise ValueError(f"there is no job called {job.kind}")


def main() -> None:
    device = sys.argv[1]
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    prepared: dict[Job, Callable[[], object]] = {}
    for line in sys.stdin:
        request = json.loads(line)
        job, calls = Job(**request["job"]), request["calls"]
        if job not in prepared:
            prepared.clear()
            torch.cuda.empty_cache()
            prepared[job] = prepare(job, device)
        call = prepared[job]
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if not job.queueing_only:
            synchronize()
        seconds = time.perf_counter() - start
        synchronize()
        print(json.dumps({"seconds": seconds / calls}), flush=True)


if __name__ == "__main__":
    main()
