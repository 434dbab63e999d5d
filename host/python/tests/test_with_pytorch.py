"""PyTorch's tensors and custom ops. These tests need a build of PyTorch for the CPU."""

import hotbay
import numpy as np
import pytest
import torch
from hotbay.torch import custom_op
from rig import wait_for
from test_broken_installs import run_snippets
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close


def test_tensors_go_in_and_out_in_place(site):
    site.put_acme()
    host, x = site.host(), torch.arange(12.0).reshape(3, 4)
    seen = torch.from_dlpack(host.op("acme.inspect/1")(x[:, 1]))
    assert seen[:2].tolist() == [x.data_ptr() + 4, 4]
    array = host.device().stream().upload(x.bfloat16().T)
    torch.from_dlpack(array)[0] = 7
    assert torch.from_dlpack(array[:2]).tolist() == [[7, 7, 7], [1, 5, 9]]
    assert torch.from_dlpack(array).dtype == torch.bfloat16


def test_a_tensor_may_be_resized_or_emptied_between_calls(host):
    scale, x = host.op("acme.scale/1"), torch.ones(4)
    scale(x)
    x.resize_(100_000).fill_(3)
    assert np.asarray(scale(x)).sum() == 600_000

    class Resizing:
        def __float__(self):
            x.resize_(1 << 22)
            return 5.0

    host.device().stream().fill(x, Resizing())
    assert x.sum() == 5 << 22
    view = x[2:]
    x.untyped_storage().resize_(0)
    with pytest.raises(hotbay.InvalidError, match="`x` has no memory"):
        scale(view)


def test_tensors_that_dlpack_describes_wrongly_are_refused(host):
    scale = host.op("acme.scale/1")
    with pytest.raises(hotbay.InvalidError, match="resolve_neg"):
        scale(torch.tensor([1 + 2j]).conj().imag)
    with FakeTensorMode():
        fake = torch.ones(8)[2:]
    for tensor in (fake, torch._efficientzerotensor(8)[2:], torch.ones(2, device="meta")):
        with pytest.raises(hotbay.InvalidError, match="no memory"):
            scale(tensor)
    with pytest.raises(hotbay.InvalidError, match="no memory"):
        torch.func.functionalize(lambda x: scale(x[2:]))(torch.ones(8))


def test_autograd_hears_of_a_write(host):
    x = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * x).sum()
    host.op("acme.scale/1")(torch.ones(2), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_custom_ops_pass_opcheck(host):
    torch.manual_seed(1)
    x, table, rows = torch.randn(7), torch.randn(3, 6).double(), torch.tensor([2, 0]).int()
    weights = torch.randn(5, 7).bfloat16()
    cases = [
        (host.op("acme.scale/1", factor=3), (x,)),
        (host.op("acme.tally/1"), (x, x.clone(), 0.5)),
        (host.op("hotbay.linear/1"), (x[None], weights, None, torch.randn(5))),
        (host.op("hotbay.linear/1"), (x[None], weights)),
        (host.op_unchecked("test.top_k/1", k=2), (table, rows, None, 1)),
    ]
    for op, arguments in cases:
        assert set(torch.library.opcheck(custom_op(op), arguments).values()) == {"SUCCESS"}
    values, columns = custom_op(cases[-1][0], "acme::top")(table, rows, None, 0)
    assert_close((values, columns), tuple(table[rows].topk(2)))
    assert_close(torch.ops.acme.top(table, rows, None, first=0)[1], columns)


def test_a_gradient_can_be_added(host):
    scale = custom_op(host.op("acme.scale/1", factor=3))
    scale.register_autograd(lambda _, gradient: scale(gradient))
    x = torch.ones(4, requires_grad=True)
    scale(x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_swap_reaches_a_compiled_model_and_no_shape_is_fixed(site):
    class Model(torch.nn.Module):
        def forward(self, x):
            total = x.sin()
            return tally(x, total, 2.0).sum() + total.sum(), inspect(x)[2] + 100

    site.put_acme(0)
    host, counter = site.host(watch=True), CompileCounterWithBackend("inductor")
    tally, inspect = (custom_op(host.op(f"acme.{name}/1")) for name in ("tally", "inspect"))
    model, events = (
        torch.compile(Model(), backend=counter, fullgraph=True, dynamic=True),
        host.events(),
    )
    for minor, length in [(0, 8), (1, 14), (2, 20)]:
        if minor:
            site.put_acme(minor)
            wait_for(events, "swapped")
        x = torch.arange(float(length))
        total, build = model(x)
        assert_close(total, (3 * x + x.sin()).sum())
        assert build == 100 + minor
    assert counter.frame_count == 1


def test_the_manuals_program_runs(site, monkeypatch):
    run_snippets(site, monkeypatch, "docs/python.md", lambda snippet: "torch" in snippet)
