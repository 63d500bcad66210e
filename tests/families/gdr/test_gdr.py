import dataclasses
import inspect
import math
import random

import pytest
import torch
from torch import Tensor

from jitops.families.gdr import reference
from jitops.families.gdr.api import fused_split_gdr_update, fused_split_gdr_update_out

from support.numerics import assert_rounded, normal, poisoned, random_view, replay_in_graph

BF16 = torch.bfloat16
every_head_dim = pytest.mark.parametrize("head_dim", [64, 128, 256])
both_implementations = pytest.mark.parametrize(
    "update", [fused_split_gdr_update, reference.fused_split_gdr_update], ids=["kernel", "fallback"]
)


@dataclasses.dataclass
class Call:
    mixed_qkv: Tensor
    A_log: Tensor
    a: Tensor
    dt_bias: Tensor
    b_gate: Tensor
    initial_state_source: Tensor | None
    initial_state_indices: Tensor | None
    key_dim: int
    value_dim: int
    num_heads_qk: int
    num_heads_v: int
    head_dim: int
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    scale: float = -1.0
    use_qk_l2norm_in_kernel: bool = True
    output: Tensor | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def run(self, update=fused_split_gdr_update):
        return update(**vars(self))

    def with_own_state(self):
        return self.but(initial_state_source=self.initial_state_source.clone(), output=None)


def random_call(device, indices=(2, 0), slots=3, steps=1, heads=(1, 2), head_dim=64, make=None):
    make = make or (lambda shape, dtype: normal(*shape, dtype=dtype, device=device))
    batch, (key_heads, value_heads) = len(indices), heads
    return Call(
        make([batch, (2 * key_heads + value_heads) * head_dim, steps], BF16),
        make([value_heads], torch.float32).sub_(1),
        make([batch * steps, value_heads], BF16),
        make([value_heads], BF16),
        make([batch * steps, value_heads], BF16),
        make([slots, value_heads, head_dim // 4, head_dim, 4], torch.float32),
        make([batch], torch.int32).copy_(torch.tensor(indices, dtype=torch.int32)),
        key_heads * head_dim,
        value_heads * head_dim,
        key_heads,
        value_heads,
        head_dim,
        output=make([batch, steps, value_heads, head_dim], BF16).fill_(math.nan),
    )


def dot_size(vector, state, state_size):
    """The terms' own errors add in quadrature. That of a common factor, like a gate, scales with the sum."""
    return (vector * state_size).norm(dim=1, keepdim=True) + (vector.mT @ state).abs()


def exact_row(call, row, state):
    """One row's outputs and final [HV, K, V] state in float64, each with the size of the terms behind it.

    Rounding errors are relative to those sizes. An error in the decay's exponent scales with the exponent.
    """
    size, heads, steps = call.head_dim, call.num_heads_v, call.mixed_qkv.shape[2]
    key_head = [head // (heads // call.num_heads_qk) for head in range(heads)]
    scale = call.scale if call.scale > 0 else size**-0.5
    outputs, output_sizes, state_size = [], [], state.abs()
    for step in range(steps):
        channels = call.mixed_qkv[row, :, step].double().view(-1, size, 1)
        q, k, v = channels[key_head], channels[call.num_heads_qk :][key_head], channels[-heads:].mT
        if call.use_qk_l2norm_in_kernel:
            q, k = (x / (x.mT @ x + 1e-6).sqrt() for x in (q, k))
        z = call.a[row * steps + step].double() + call.dt_bias.double()
        x = call.softplus_beta * z
        softplus = torch.where(x > call.softplus_threshold, z, x.exp().log1p() / call.softplus_beta)
        exponent = (-call.A_log.double().exp() * softplus).view(-1, 1, 1)
        strength = call.b_gate[row * steps + step].double().sigmoid().view(-1, 1, 1)
        state, state_size = state * exponent.exp(), state_size * exponent.exp() * (1 + exponent.abs())
        state_size = state_size + k.abs() * strength * (v.abs() + dot_size(k, state, state_size))
        state = state + k @ (strength * (v - k.mT @ state))
        outputs.append(scale * q.mT @ state)
        output_sizes.append(scale * dot_size(q, state, state_size))
    return torch.stack(outputs)[:, :, 0], torch.stack(output_sizes)[:, :, 0], state, state_size


def as_matrices(stored):
    rows = torch.arange(stored.shape[2], device=stored.device)
    return stored.double().transpose(2, 3)[:, rows // 4, rows % 4]


def check(call, update=fused_split_gdr_update, rows=None):
    """Runs a call, and checks its output and every slot."""
    source, indices = call.initial_state_source, call.initial_state_indices
    before = [] if source is None else source.clone()
    indices = [0] * len(call.mixed_qkv) if indices is None else indices.tolist()
    output = call.run(update)
    assert call.output is None or output is call.output
    untouched = set(range(len(before))) - set(indices)
    for row in rows or range(len(indices)):
        slot = indices[row]
        owner = 0 <= slot < len(before) and indices.index(slot) == row
        zero = output.new_zeros(call.num_heads_v, call.head_dim, call.head_dim, dtype=torch.float64)
        exact, size, state, state_size = exact_row(call, row, as_matrices(before[slot]) if owner else zero)
        assert_rounded(output[row], exact, size)
        if owner:
            assert_rounded(as_matrices(source[slot]).float(), state, state_size)
    assert all(torch.equal(source[slot], before[slot]) for slot in untouched)
    return output


def test_the_signature_is_aiters():
    parameters = inspect.signature(fused_split_gdr_update).parameters
    assert list(parameters) == [field.name for field in dataclasses.fields(Call)]
    assert [parameter.default for parameter in parameters.values()][-5:] == [1.0, 20.0, -1.0, True, None]


@both_implementations
@every_head_dim
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_head_sizes_and_step_counts(device, update, head_dim, steps):
    check(random_call(device, steps=steps, heads=(2, 4), head_dim=head_dim), update)
    # So little work takes the narrow kernel, even on the cpu arch's single multiprocessor.
    check(random_call(device, indices=[1], steps=steps, heads=(1, 1), head_dim=head_dim), update)


def test_many_steps_at_once_equal_one_at_a_time(device):
    call = random_call(device, indices=[1], steps=67, heads=(1, 1))
    single = call.with_own_state()
    output = check(call)
    for step in range(67):
        now = slice(step, step + 1)
        part = single.but(mixed_qkv=call.mixed_qkv[..., now], a=call.a[now], b_gate=call.b_gate[now])
        assert torch.equal(part.run(), output[:, now])
    assert torch.equal(single.initial_state_source, call.initial_state_source)


@pytest.mark.parametrize("seed", range(30))
def test_any_strides_and_options_touch_only_their_own_elements(device, seed):
    rng = random.Random(seed)
    call = random_call(
        device,
        indices=[rng.randint(-1, 3) for _ in range(rng.randint(1, 3))],
        steps=rng.randint(1, 3),
        heads=rng.choice([(1, 1), (1, 3), (2, 2)]),
        head_dim=rng.choice([64, 64, 128, 256]),
        make=lambda shape, dtype: random_view(rng, shape, dtype, device),
    ).but(
        softplus_beta=rng.choice([1.0, 0.25, 2.0]),
        softplus_threshold=rng.choice([20.0, 0.5, math.inf]),
        scale=rng.choice([-1.0, 0.0, 0.3]),
        use_qk_l2norm_in_kernel=rng.random() < 0.6,
    )
    written = call.output, call.initial_state_source
    before = [tensor._base.clone() for tensor in written]
    check(call)
    for tensor, expected in zip(written, before, strict=True):
        expected.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)
        assert torch.equal(tensor._base, expected)


@pytest.mark.parametrize(("offset", "padding"), [(4, 8), (1, 0), (0, 3)])
def test_states_in_padded_or_misaligned_pages(device, offset, padding):
    call = random_call(device)
    size = call.initial_state_source[0].numel()
    pages = normal(offset + 3 * (size + padding), dtype=torch.float32, device=device)[offset:].view(3, -1)
    check(call.but(initial_state_source=pages[:, :size].view_as(call.initial_state_source)))


def test_expanded_inputs(device):
    call = random_call(device, steps=2)
    inputs = ("mixed_qkv", "A_log", "a", "dt_bias", "b_gate", "initial_state_indices")
    check(call.but(**{name: vars(call)[name][:1].expand_as(vars(call)[name]) for name in inputs}))


@both_implementations
@pytest.mark.parametrize(
    "indices", [[-1, 1, -(2**31)], [3, 2**31 - 1, 0], [-1, -1], [1, 1, 0, 1, 0], [5, 5, 2]], ids=str
)
def test_rows_without_a_slot_of_their_own_start_from_zero_and_store_nothing(device, update, indices):
    call = random_call(device, indices=indices)
    guarded = poisoned(7, *call.initial_state_source.shape[1:], dtype=torch.float32, device=device)
    check(call.but(initial_state_source=guarded[1:4].normal_()), update)
    assert guarded[0].isnan().all() and guarded[4:].isnan().all()


def test_duplicates_far_apart(device):
    indices = [-1] * 300
    indices[0] = indices[128] = 0
    indices[127] = indices[299] = 1
    indices[257] = indices[258] = 2
    check(random_call(device, indices=indices, heads=(1, 1)), rows=[0, 127, 128, 257, 258, 299])


@both_implementations
def test_missing_state_or_indices(device, update):
    call = random_call(device, steps=2).but(output=None)
    stateless = check(call.but(initial_state_source=None, initial_state_indices=None), update)
    assert stateless.is_contiguous()
    for empty in (None, call.initial_state_source[:0], torch.empty(0, device=device)):
        assert torch.equal(call.but(initial_state_source=empty).run(update), stateless)
    check(random_call(device, indices=[0]).but(initial_state_indices=None), update)
    for missing in (None, call.initial_state_indices[:0]):
        with pytest.raises(ValueError, match="initial_state_indices is needed"):
            call.but(initial_state_indices=missing).run(update)


@both_implementations
@pytest.mark.parametrize(("indices", "steps"), [([], 2), ([0, 1], 0)])
def test_no_rows_or_no_steps(device, update, indices, steps):
    call = random_call(device, indices=indices, steps=steps)
    copy = call.with_own_state()
    assert copy.run(update).shape == (len(indices), steps, 2, 64)
    assert torch.equal(copy.initial_state_source, call.initial_state_source)


@both_implementations
@pytest.mark.parametrize("threshold", [20.0, 1000.0])
def test_zero_rows_and_extreme_gates(device, update, threshold):
    call = random_call(device, indices=[0, 1, 2], heads=(1, 4)).but(softplus_threshold=threshold)
    call.mixed_qkv[0] = 0
    call.mixed_qkv[2] *= 1e-4  # where the norm's epsilon matters
    call.A_log.copy_(torch.tensor([-5.0, 2.0, 0.0, 10.0]))
    call.a[:] = torch.tensor([200.0, -200.0, 30.0, -12.0])
    call.b_gate[:] = torch.tensor([200.0, -200.0, 0.0, -9.0])
    check(call, update)


def test_a_nan_stays_in_its_own_head(device):
    call = random_call(device)
    clean = call.with_own_state().run()
    call.a[0, 1] = math.nan
    clean[0, 0, 1] = math.nan
    torch.testing.assert_close(call.run(), clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("indices", "steps"), [([1], 1), ([1], 3), ([2, 0], 3)])
def test_the_output_may_replace_the_values(device, indices, steps):
    call = random_call(device, indices=indices, steps=steps)
    expected = call.with_own_state().run()
    values = call.mixed_qkv[:, 2 * call.key_dim :].mT.unflatten(2, (2, 64))
    assert torch.equal(call.but(output=values).run(), expected)


def bad_arguments(call):
    qkv, state, output = call.mixed_qkv, call.initial_state_source, call.output
    return [
        (ValueError, "does not support HEAD_DIM=96", {"head_dim": 96}),
        (ValueError, "must be positive", {"num_heads_v": -2, "output": None}),
        (ValueError, "positive multiple of num_heads_qk", {"num_heads_qk": 0}),
        (ValueError, "positive multiple of num_heads_qk", {"num_heads_qk": 3}),
        (ValueError, "key_dim is 32", {"key_dim": 32}),
        (ValueError, "value_dim is 64", {"value_dim": 64}),
        (ValueError, "softplus_beta must be positive", {"softplus_beta": 0.0}),
        (ValueError, "softplus_threshold is NaN", {"softplus_threshold": math.nan}),
        (ValueError, "scale is NaN", {"scale": math.nan}),
        (ValueError, "mixed_qkv must have 3 dimensions", {"mixed_qkv": qkv[0]}),
        (ValueError, "mixed_qkv must have 3 dimensions", {"mixed_qkv": qkv[0], "output": None}),
        (ValueError, r"mixed_qkv has shape \[2, 255, 1\].* \[2, 256, 1\]", {"mixed_qkv": qkv[:, 1:]}),
        (ValueError, "A_log has shape", {"A_log": call.A_log[0]}),
        (ValueError, "dt_bias has shape", {"dt_bias": call.dt_bias[1:]}),
        (ValueError, "a has shape", {"a": call.a[1:]}),
        (ValueError, "b_gate has shape", {"b_gate": call.b_gate.flatten()}),
        (ValueError, "initial_state_source has shape", {"initial_state_source": state.view(3, 2, 64, 64)}),
        (ValueError, "initial_state_source has shape", {"initial_state_source": state[0, 0, 0, 0, 0]}),
        (ValueError, "indices has shape", {"initial_state_indices": call.initial_state_indices[1:]}),
        (ValueError, "output has shape", {"output": output[:, 0]}),
        (ValueError, "output is an expanded view", {"output": output[:1].expand_as(output)}),
        (ValueError, "source is an expanded view", {"initial_state_source": state[:1].expand_as(state)}),
        (ValueError, "output overlaps mixed_qkv", {"output": qkv.flatten()[8:264].view_as(output)}),
        (ValueError, "source overlaps A_log", {"A_log": state.flatten()[5:7]}),
        (TypeError, "mixed_qkv must be a torch.Tensor", {"mixed_qkv": None, "output": None}),
        (TypeError, "mixed_qkv must be bfloat16, not float16", {"mixed_qkv": qkv.half()}),
        (TypeError, "A_log must be float32", {"A_log": call.dt_bias}),
        (TypeError, "dt_bias must be bfloat16", {"dt_bias": call.A_log}),
        (TypeError, "source must be float32", {"initial_state_source": state.to(BF16)}),
        (TypeError, "indices must be int32", {"initial_state_indices": call.initial_state_indices.long()}),
        (TypeError, "output must be bfloat16", {"output": output.float()}),
    ]


def test_bad_arguments_name_their_cause_and_change_nothing(device):
    call = random_call(device)
    before = call.initial_state_source.clone()
    for exception, message, changes in bad_arguments(call):
        with pytest.raises(exception, match=message):
            call.but(**changes).run()
    assert torch.equal(call.initial_state_source, before) and call.output.isnan().all()


def test_opcheck_and_compile(device):
    call = random_call(device)
    call.output.zero_()
    for sample in (call, call.but(initial_state_source=None, initial_state_indices=None)):
        torch.library.opcheck(fused_split_gdr_update_out.overload, tuple(vars(sample).values()))

    compiled = torch.compile(fused_split_gdr_update, fullgraph=True, dynamic=True)
    for indices, steps in [([2, 0], 2), ([1, -1, 0], 3)]:
        eager = random_call(device, indices=indices, steps=steps)
        traced = eager.with_own_state()
        assert torch.equal(traced.run(compiled), eager.run())
        assert torch.equal(traced.initial_state_source, eager.initial_state_source)


@pytest.mark.gpu
@every_head_dim
@pytest.mark.parametrize("steps", [1, 3])
def test_a_serving_batch(head_dim, steps):
    indices = torch.randperm(40)[:28].tolist()
    indices += [indices[5], -1, 40, 2**31 - 1]
    check(random_call("cuda", indices=indices, slots=40, steps=steps, heads=(16, 32), head_dim=head_dim))


@pytest.mark.gpu
def test_more_rows_than_a_grid_holds():
    indices = [-1] * 66000
    indices[3], indices[65535], indices[65536], indices[65999] = 0, 1, 0, 2
    check(random_call("cuda", indices=indices, heads=(1, 1)), rows=[3, 65534, 65535, 65536, 65999])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [2, 256])
def test_offsets_beyond_2_to_the_31(heads):
    call = random_call("cuda", indices=[2, 0, 1], heads=(1, heads))

    def spread(tensor):
        storage = tensor.new_empty(2**31 + 2**21)
        return storage.as_strided(tensor.shape, (2**30 + 64, *tensor.stride()[1:])).copy_(tensor)

    names = ("mixed_qkv", "initial_state_source", "output")
    check(call.but(**{name: spread(vars(call)[name]) for name in names}))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(16, 32), (16, 128)], ids=str)
def test_a_chain_of_overlapped_launches_in_a_graph_and_on_a_stream(heads):
    call = random_call("cuda", indices=[2, 0, 1], heads=heads, head_dim=128)
    start = call.initial_state_source.clone()

    def chain(pause=lambda: None):
        call.initial_state_source.copy_(start)
        for _ in range(30):
            pause()
            call.run()
        return torch.cat([call.output.flatten(), call.initial_state_source.flatten()])

    result, graph = replay_in_graph(chain)
    call.mixed_qkv.normal_()
    call.initial_state_indices.copy_(torch.tensor([1, -1, 2]))
    graph.replay()
    assert torch.equal(result, chain(torch.cuda.synchronize))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(result, chain())
