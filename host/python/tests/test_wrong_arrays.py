"""Arrays, views and the built-in ops give NumPy's answers on every sort of device."""

import random

import hotbay
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from test_wrong_ops import LAYOUTS, floats

TYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


@pytest.mark.parametrize("dtype", TYPES)
def test_each_type_goes_there_and_back(stream, dtype):
    x = np.arange(6, dtype=dtype).reshape(2, 3)
    there = stream.upload(x)
    back = np.asarray(
        stream.download(stream.add(there, stream.fill(stream.empty((2, 3), x.dtype), 2)))
    )
    assert back.dtype == x.dtype
    assert_array_equal(back, x + 2)


@pytest.mark.parametrize("place", [np.copy, "upload"])
def test_the_built_in_ops(stream, place):
    place = stream.upload if place == "upload" else place
    a, b = floats(3, 4), floats(3, 4)[::-1].copy()
    assert_array_equal(stream.mul(place(a), place(b)), a * b)
    assert_array_equal(stream.axpy(2, place(a), place(b)), 2 * a + b)
    assert_array_equal(stream.max(place(a)), a.max(-1))
    assert_array_equal(stream.sum(place(a[0])), a[0].sum())
    assert_array_equal(stream.sum(place(np.full(3, 100, np.int8)), dtype="int64"), 300)
    assert_array_equal(stream.matmul(place(a), place(b).transpose()), a @ b.T)
    assert_array_equal(stream.matmul(place(a).transpose(), place(b)[:, 1:3]), a.T @ b[:, 1:3])
    batch, out = floats(2, 5, 3), place(floats(2, 5, 4))
    stream.matmul(place(batch), place(a), out, alpha=2, beta=-1)
    assert_array_equal(out, 2 * batch @ a - floats(2, 5, 4))
    assert_array_equal(stream.matmul(place(a[:, :0]), place(b.T[:0])), np.zeros((3, 3)))
    assert stream.add(place(a[:0]), place(b[:0])).shape == (0, 4)


@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_the_programs_gives_the_dense_answer(stream, lay_out):
    x, y, z = (lay_out(floats(9) + it) for it in range(3))
    stream.axpy(2, x, y)
    stream.copy(stream.upload(y), z)
    assert_array_equal(z, 3 * floats(9) + 1)


def test_a_product_is_written_to_a_transposed_output_or_between_gaps(stream):
    a, whole = floats(3, 3), np.full((3, 5), 9, np.float32)
    assert_array_equal(stream.matmul(a, a[::-1], np.empty_like(a).T), a @ a[::-1])
    stream.matmul(a, a, whole[:, 1:4])
    assert_array_equal(whole, np.pad(a @ a, ((0, 0), (1, 1)), constant_values=9))


def test_views_are_numpys(stream):
    choose, x = random.Random(1), np.arange(120, dtype=np.int32).reshape(4, 5, 6)
    whole = stream.upload(x)
    for _ in range(200):
        ours, theirs = whole, x
        for _ in range(2):
            order = choose.sample(range(theirs.ndim), theirs.ndim)
            ours, theirs = ours.transpose(*order), theirs.transpose(order)
            index = [
                choose.randrange(-length, length)
                if length and choose.random() < 0.3
                else slice(
                    choose.randint(-7, 3), choose.randint(0, 7), choose.choice([1, 2, 10**30])
                )
                for length in theirs.shape
            ]
            gap = choose.randint(0, len(index))
            index[gap : gap + choose.randint(0, 1)] = [...]
            ours, theirs = ours[tuple(index)], theirs[tuple(index)]
        assert ours.shape == theirs.shape
        assert_array_equal(stream.download(ours), theirs)
    assert_array_equal(whole[1].reshape((-1, 10)), x[1].reshape(-1, 10))


def test_an_array_behaves_as_a_python_number_and_sequence(stream):
    greatest, x = stream.max(np.uint8([3, 55])), stream.upload(floats(6).astype("f2")).reshape(2, 3)
    assert (int(greatest), float(greatest), greatest.item(), bool(x[1, 0])) == (55, 55.0, 55, False)
    assert [[it.item() for it in row] for row in x.transpose((-1, 0))] == floats(2, 3).T.tolist()
    assert np.empty(x.shape, x.dtype).dtype == np.float16
    for misuse in (lambda: list(greatest), lambda: 0 in x):
        with pytest.raises(TypeError):
            misuse()


MISTAKES = [
    (lambda s, x: s.add(x, x[0]), r"`b` has the shape \(3,\), not \(2, 3\)"),
    (lambda s, x: s.add(x, s.zeros((2, 3), "float64")), "holds f32, and another holds f64"),
    (lambda s, x: s.add(x[:, 0], x[:, 1]), "side by side"),
    (lambda s, x: s.matmul(x, x), "have no product"),
    (lambda s, x: s.copy(x, floats(3, 2)), "one type and shape"),
    (lambda s, x: s.fill(x.freeze()[0], 1), "frozen"),
    (lambda s, x: s.zeros(-1), "no array has the shape"),
    (lambda s, x: s.zeros((1 << 40, 1 << 40)), "no memory can hold"),
    (lambda s, x: s.zeros(1, "complex64"), "no type of element"),
    (lambda s, x: s.zeros(1, "i8"), "no type of element"),
    (lambda s, x: s.add(x, x, as_strided(floats(3), (2, 3), (0, 4))), "one element twice"),
    (lambda s, x: s.fill(s.zeros(1, np.int32), 1 << 200), "does not fit in i32"),
    (lambda s, x: bool(x), "6 elements, not one"),
    (lambda s, x: x.reshape(5), "do not fill"),
    (lambda s, x: x[::-1], "backwards"),
    (lambda s, x: x._view(1, [6], None), "outside its array"),
]


@pytest.mark.parametrize(("call", "words"), MISTAKES)
def test_a_wrong_call_names_its_mistake(stream, call, words):
    with pytest.raises(hotbay.InvalidError, match=words):
        call(stream, stream.upload(floats(2, 3)))


def test_events_order_and_time_streams(stream):
    with stream.device.stream() as other:
        before, x = stream.record(), stream.fill(stream.empty(100), 1)
        after = stream.record()
        other.wait_for(after)
        total = other.sum(x)
    assert other.is_idle and after.is_done and after.seconds_since(before) >= 0
    assert_array_equal(total, 100)
