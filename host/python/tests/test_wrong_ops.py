"""Named ops and kernels give NumPy's answers, and a wrong call says what is wrong."""

import array
import ctypes

import hotbay
import numpy as np
import pytest
from numpy.testing import assert_array_equal


def floats(*shape):
    return (np.arange(np.prod(shape), dtype=np.float32) % 7 - 3).reshape(shape)


def test_an_output_is_written_in_place_or_allocated(host):
    scale, x, y = host.op("acme.scale/1", factor=3), floats(5), np.zeros(5, np.float32)
    assert scale(x, out=y) is y
    assert_array_equal(y, 3 * x)
    for result in (scale(x), scale(x=x, out=None)):
        assert (result.shape, result.dtype, result.device) == ((5,), "float32", None)
        assert_array_equal(np.from_dlpack(result), 3 * x)
    assert scale(x[:0]).shape == (0,)


def test_an_op_on_the_devices_arrays_leaves_its_result_there(host):
    scale, stream = host.op("acme.scale/1"), host.device().stream()
    x = stream.upload(floats(4, 3))
    for result in (scale(x[:, 1]), stream.call(scale, x[:, 1])):
        assert result.device == stream.device
        assert_array_equal(result, 2 * floats(4, 3)[:, 1])


LAYOUTS = {
    "every other": lambda x: np.repeat(x, 2)[::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "unaligned": lambda x: np.frombuffer(bytearray(b"." + x.tobytes()), x.dtype, offset=1),
    "a field": lambda x: np.rec.fromarrays([x, x.astype("i1")], names="x,other").x,
    "array.array": lambda x: array.array("f", x),
    "ctypes": lambda x: (ctypes.c_float * len(x))(*x),
}


@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_dense_answer(host, lay_out):
    x, total, pairs = lay_out(floats(9)), lay_out(floats(9) + 1), lay_out(floats(4))
    assert host.op("acme.tally/1")(x, total, 0.5, pairs=pairs) is pairs
    assert_array_equal(total, 1.5 * floats(9) + 1)
    assert_array_equal(pairs, floats(4, 2).sum(1))


def test_the_gaps_in_an_output_are_left_alone(host):
    whole = np.full(9, 9, np.float32)
    host.op("acme.scale/1")(np.broadcast_to(np.float32(1), 3), out=whole[1::3])
    assert whole.tolist() == [9, 2, 9] * 3


def test_optional_operands_scalars_and_several_outputs(host):
    with pytest.raises(hotbay.InvalidError, match="op_unchecked"):
        host.op("test.top_k/1", k=2)
    top, table = host.op_unchecked("test.top_k/1", k=np.int64(2)), np.array([[9.0, 1, 5, 3]])
    rows = np.zeros(1, np.int32)
    values, columns = top(table, rows, None, 1)
    assert (np.asarray(values).tolist(), np.asarray(columns).tolist()) == ([[5, 3]], [[2, 3]])
    values, _ = top(table, rows, first=0, bias=np.array([0.0, 20, 0, 0]))
    assert np.asarray(values).tolist() == [[21, 9]]
    with pytest.raises(hotbay.InvalidError, match="`first` is 3, but must be at most 2"):
        top(table, rows, first=3)


def test_the_backends_own_op_takes_transposed_weights(host):
    x, weights = floats(3, 40), floats(40, 5).astype(np.float16)
    assert_array_equal(host.op("hotbay.linear/1")(x, weights.T), x @ weights)


X = floats(4)
MISTAKES = [
    (lambda op: op(), TypeError, "needs `x`"),
    (lambda op: op(X, X.copy()), TypeError, "outputs go by their names"),
    (lambda op: op(X, x=X), TypeError, "`x` twice"),
    (lambda op: op(X, factor=2), TypeError, "has no `factor`"),
    (lambda op: op([1.0]), TypeError, "`x` takes an array .* not list"),
    (lambda op: op(X.astype("f8")), hotbay.InvalidError, "`x` holds f64, not f32"),
    (lambda op: op(X.astype(">f4")), hotbay.UnsupportedError, "byte order"),
    (lambda op: op(X > 0), hotbay.UnsupportedError, "no type for"),
    (lambda op: op(X.reshape((1,) * 8 + (4,))), hotbay.InvalidError, "at most 8 axes"),
    (lambda op: op(X, out=floats(5)), hotbay.InvalidError, "`out` has 5 on axis 0"),
    (lambda op: op(X, out=np.broadcast_to(X.copy(), 4)), hotbay.InvalidError, "read-only"),
    (lambda op: op(np.broadcast_to(X[0], 1 << 55)), MemoryError, "help"),
]


@pytest.mark.parametrize(("call", "kind", "words"), MISTAKES)
def test_a_wrong_call_names_its_mistake(host, call, kind, words):
    with pytest.raises(kind, match=words):
        call(host.op("acme.scale/1"))


def test_a_wrong_request_for_an_op_has_a_code_and_help(host):
    with pytest.raises(hotbay.UnsupportedError) as raised:
        host.op("acme.scael/1")
    assert (raised.value.code, raised.value.help) == ("unsupported", 'did you mean "acme.scale/1"?')
    with pytest.raises(hotbay.InvalidError, match="factro"):
        host.op("acme.scale/1", factro=3)
    with pytest.raises(hotbay.InvalidError, match="JSON"):
        host.op("acme.scale/1", factor=float("nan"))


def test_kernels_take_their_shape_from_their_inputs(host):
    device, x = host.device(), floats(2, 3)
    params = {"x": "input f32", "out": "output float32"}
    squares = device.compile("out = x * x", params, reduce="sum")
    params = {"a": "scalar i32", "sums": "table f32", "x": "in-out f32"}
    shift = device.compile("x += a * sums[row]", params)
    sums = squares(x)
    assert_array_equal(sums, [14, 5])
    assert shift(2, sums, x=x) is None
    assert_array_equal(x, floats(2, 3) + [[28], [10]])
    count = device.compile("out = 10 * row + col", {"out": "output u8"})
    assert count(out=np.zeros((2, 2), np.uint8)).tolist() == [[0, 1], [10, 11]]

    with pytest.raises(hotbay.InvalidError, match="gives .* a shape"):
        count()
    with pytest.raises(hotbay.InvalidError, match="does not fit in i32"):
        shift(1 << 31, sums, x)
    with pytest.raises(TypeError, match="needs `x`"):
        shift(2, sums)
    with pytest.raises(hotbay.InvalidError) as raised:
        device.compile("out = nonsense", {"out": "output f32"})
    assert raised.value.code == "compile-error"


def test_reprs_say_what_a_handle_is(host):
    stream = host.device().stream()
    assert "acme running" in repr(host)
    assert (
        repr(stream.zeros((2, 3), np.int8).freeze()) == "<hotbay.Array int8[2, 3] on cpu:0, frozen>"
    )
    op = host.op("acme.scale/1", factor=3)
    assert repr(op).startswith("<hotbay.Op acme.scale/1(") and repr(op).endswith("with factor=3>")
    assert (op.name, op.providers, op.attributes) == ("acme.scale/1", ["acme"], {"factor": 3})
