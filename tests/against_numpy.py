"""Compares `hotbay compute` with NumPy. Usage: against_numpy.py HOTBAY, in a scratch folder."""

import itertools
import subprocess
import sys

import numpy as np

rng = np.random.default_rng(1)
TOLERANCE = {"f2": 2e-3, "f4": 2e-5, "f8": 1e-12}
# Memory order, byte order and header version, taken in turn for each file.
forms = itertools.cycle(itertools.product("CF", "<>", [(1, 0), (2, 0), (3, 0)]))
checks = 0


def array(shape, dtype, nan=False):
    values = rng.normal(size=shape) if dtype[0] == "f" else rng.integers(-100, 100, size=shape)
    values = np.asarray(values).astype(dtype)
    if nan and values.size:
        values.flat[values.size // 2] = np.nan
    return values


def save(name, values):
    order, endian, version = next(forms)
    stored = np.asarray(values.astype(values.dtype.newbyteorder(endian)), order=order)
    with open(name, "wb") as file:
        np.lib.format.write_array(file, stored, version=version)
    return name


def check(args, expected, scale=1.0):
    global checks
    subprocess.run(
        [sys.argv[1], "compute", *args, "-o", "out.npy"], check=True, stdout=subprocess.DEVNULL
    )
    got, expected = np.load("out.npy"), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (args, got, expected)
    if got.dtype.kind == "f":
        tolerance = TOLERANCE[got.dtype.str[1:]]
        np.testing.assert_allclose(
            got, expected, rtol=tolerance, atol=tolerance * scale, err_msg=str(args)
        )
    else:
        np.testing.assert_array_equal(got, expected, err_msg=str(args))
    checks += 1


PRODUCTS = [
    ((1, 1), (1, 1)), ((7, 13), (13, 5)), ((129, 67), (67, 131)), ((0, 4), (4, 3)), ((3, 0), (0, 5)),
    ((3, 4), (4, 0)), ((5,), (5,)), ((5,), (5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 2)),
    ((3, 5), (2, 5, 7)), ((0, 3, 5), (5, 2)),
]  # fmt: skip
SHAPES = [(), (1,), (0,), (3, 0, 2), (7, 11, 3), (100_003,)]

for index, (left, right) in enumerate(PRODUCTS):
    for dtype in ["f4", ["f8", "f2", "i4", "u1"][index % 4]]:
        a, b = array(left, dtype, nan=dtype == "f4" and index % 2 == 0), array(right, dtype)
        check(["matmul", save("a.npy", a), save("b.npy", b)], a @ b, scale=left[-1] ** 0.5)

for index, shape in enumerate(SHAPES):
    for dtype, nan in [("f4", False), ("f8", True), (["i1", "u2", "f2"][index % 3], False)]:
        x, y = array(shape, dtype, nan), array(shape, dtype)
        files = [save("x.npy", x), save("y.npy", y)]
        wide = x.astype("f8") if dtype[0] == "f" else x
        total = wide.sum().astype(x.sum().dtype)
        check(["sum", files[0]], total, scale=x.size**0.5)
        blend = np.asarray(2 * wide.astype("f8") + np.tanh(y.astype("f8")))
        bindings = ["a=2", f"x={files[0]}", f"y={files[1]}"]
        check(
            ["map", "out = a * x + tanh(y)", *bindings],
            blend.astype(dtype if dtype[0] == "f" else "f8"),
        )
        if x.size:
            check(["max", files[0]], x.max())

x, row = array((5, 7), "i2"), array((7,), "i2")
files = [save("x.npy", x), save("row.npy", row)]
check(["add", *files], x + row)
check(["mul", *files], x * row)
check(["axpy", "-3", *files], -3 * x + row)
check(["sum", "--per-row", files[0]], x.sum(axis=-1))
check(["max", "--per-row", files[0]], x.max(axis=-1))
check(["map", "out = 3 * (x - y)", "x=x.npy", "y=row.npy"], 3 * (x - row))
with np.errstate(all="ignore"):
    check(["map", "out = x / (y - y)", "x=x.npy", "y=row.npy"], x / (row - row))
print(f"{checks} results agree with NumPy {np.__version__}")
