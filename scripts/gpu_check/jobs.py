"""What is timed. `torch_peer.py` and `tests/gpu-timer` each do every kind of job their own way.

A job works on an array `x` of `rows` by `cols`:

| kind | work |
|---|---|
| launch, bare-launch | one kernel on one element: through the library, or `cuLaunchKernel` itself |
| matmul | `x` times the transpose of a square matrix, as a linear layer does |
| copy | `x` to another array on the device |
| add | the built-in op |
| map, map-by-column | portable maps: `max(x, 0)`, and `x` plus a bias for each column |
| sum, max | the built-in ops, for each row |
| squares | a portable reduction: the sum of each row's squares, or in PyTorch its root |
| upload, download, upload-pinned | `x` from or to the host's ordinary or pinned memory |
| allocating-loop | allocates two results, adds, sums and drops them |
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Job:
    kind: str
    data_type: str
    rows: int
    cols: int
    # The clock stops when the last call returns, and not when its work has ended.
    queueing_only: bool = False


@dataclass(frozen=True)
class Row:
    job: Job
    # hotbay's own job to compare with, and that job's bytes over this one's.
    yardstick: tuple[Job, float] | None = None
    # The least speed, as a share of the yardstick's, or else of PyTorch's.
    target: float | None = None


def streaming(job: Job, arrays: int) -> Row:
    """A job that reads or writes so many arrays. A copy does two."""
    return Row(job, (replace(job, kind="copy"), 2 / arrays), 0.85)


def rows(simulated: bool) -> list[Row]:
    """On a GPU, the arrays that are streamed are many times the size of its cache."""
    sides, length = ([8, 16], 1 << 11) if simulated else ([1024, 4096, 8192], 1 << 28)
    launch = Job("launch", "f32", 1, 1, queueing_only=True)
    found = [
        Row(launch, (replace(launch, kind="bare-launch"), 1), 1 / 1.1),
        Row(replace(launch, kind="add")),
    ]
    for data_type in ("f32", "f16", "bf16"):
        shapes = [(side, side) for side in sides] + [(1, side) for side in sides[1:]]
        found += [Row(Job("matmul", data_type, *shape), target=0.95) for shape in shapes]
    for data_type in ("f32", "bf16"):
        for kind, arrays in (("add", 3), ("map", 2), ("sum", 1), ("max", 1), ("squares", 1)):
            found.append(streaming(Job(kind, data_type, 1, length), arrays))
        found.append(streaming(Job("map-by-column", data_type, length // 1024, 1024), 2))
        found += [streaming(Job("sum", data_type, length // it, it), 1) for it in (32, 128, 1024)]
    for kind in ("upload", "download", "upload-pinned"):
        found.append(Row(Job(kind, "f32", 1, length // 8)))
    return [*found, Row(Job("allocating-loop", "f32", sides[0], sides[0]))]
