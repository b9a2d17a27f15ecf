"""A prefill chunk's values and scratch share memory, but never with anything that an op or its neighbour needs."""

from itertools import count, pairwise

import pytest

from kernels_gpu.drivers.base import Buffer
from strata.backends.gpu.lifetimes import Use, share_buffers
from strata.backends.gpu.workspace import Workspace
from strata.gguf.reader import ModelFile
from strata.models import attach_head, open_model
from tests.support import FIXTURES, MODEL_NAMES
from tests.support.devices import limits_for


def workspace_of(name):
    model = open_model(ModelFile(FIXTURES / f"{name}.gguf"))
    attach_head(model, None)
    program = model.build_program()
    addresses = count(2**32, 2**32)
    return program, Workspace(lambda size, on_host: Buffer(next(addresses), size, on_host), program, limits_for(96), ())


def test_a_small_use_takes_the_buffer_of_a_large_one_that_is_over():
    uses = {"early": Use(10, 0, 1), "next": Use(5, 2, 2), "late": Use(7, 3, 4)}
    assert share_buffers(uses) == ([10, 5], {"early": 0, "late": 0, "next": 1})


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_no_value_is_overwritten_before_its_last_reader(name):
    program, workspace = workspace_of(name)
    scratch = workspace.scratch_by_op()
    held = {}
    for op in program.ops:
        held |= {buffer.address: None for buffer in scratch[op].buffers.values()}
        held[workspace.values[op.out].address] = op.out
        assert all(held[workspace.values[value].address] is value for value in op.inputs)
    assert workspace.values[program.ops[-1].out] == workspace.values[program.result]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_an_op_leaves_alone_all_that_the_one_before_has_used(name):
    program, workspace = workspace_of(name)
    scratch = workspace.scratch_by_op()
    for earlier, later in pairwise(program.ops):
        values = {*earlier.inputs, earlier.out, *later.inputs, later.out}
        buffers = [workspace.values[value] for value in values]
        buffers += [*scratch[earlier].buffers.values(), *scratch[later].buffers.values()]
        assert len({buffer.address for buffer in buffers}) == len(buffers)
