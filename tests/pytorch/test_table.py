"""Tables, which choose among an op's libraries."""

import pickle

import pytest
import torch
from torch import Tensor

import jitops
from jitops.loader.table import Dtype, Given, Row, Size, Table, Value

SOURCE = """
#include <jitops/op.h>
void which(jitops::MutTensor out, jitops::Tensor x, jitops::Optional<jitops::Tensor>, int64_t mode) {
  JITOPS_DECLINE_UNLESS(x.size(0) <= LONGEST, "x has more than ", LONGEST, " rows");
  out.data<int64_t>()[0] = BASE + WIDTH + sizeof(jitops::DTYPE);
}
JITOPS_EXPORT(which);
"""


def library(kind, base, longest, widths, **options):
    variants = {"KERNELS": [kind], "DTYPE": ["float32", "float16"], "WIDTH": widths}
    defines = {"BASE": base, "LONGEST": longest}
    return jitops.load_inline("tabled", SOURCE, language="cpp", variants=variants, defines=defines, **options)


TABLE = Table(
    {
        "DTYPE": Dtype("x"),
        "WIDTH": Size("x", -1, round_up=True),
        "biased": Given(tensors=["bias"]),
        "mode": Value("mode", ["plain", "careful"]),
    },
    [
        library("elsewhere", 3000, 9, [10], archs=["gfx950"]),
        Row(jitops.load_inline("never_built", "#error", variants={"KERNELS": ["other"]}), if_built=True),
        Row(library("fast", 1000, 4, [10]), when={"biased": False, "mode": "plain"}),
        library("general", 2000, 8, [10, 20]),
    ],
    device="x",
)


@jitops.op(TABLE)
def which(x: Tensor, bias: Tensor | None = None, mode: int = 0) -> Tensor:
    return x.new_empty(1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "expected", "kind"),
    [
        ((torch.ones(4, 10),), 1014, "fast"),
        ((torch.ones(4, 3).half(),), 1012, "fast"),
        ((torch.ones(4, 11),), 2024, "general"),
        ((torch.ones(4, 10), torch.ones(1)), 2014, "general"),
        ((torch.ones(4, 10), None, 1), 2014, "general"),
        ((torch.ones(5, 10),), 2014, "general"),
    ],
    ids=["first", "rounded up", "too wide", "given", "named value", "declined"],
)
def test_the_first_row_that_serves_a_call_takes_it(arguments, expected, kind):
    assert [
        which(*arguments).item(),
        which.overload(*arguments, *(None, 0)[len(arguments) - 1 :]).item(),
    ] == [expected] * 2
    with TABLE.watching() as taken:
        assert which(*arguments).item() == expected
    assert taken == [kind]


def test_watching_puts_a_kind_first_for_a_while():
    x = torch.ones(4, 10)
    with TABLE.watching("general"):
        assert which(x).item() == 2014
    assert which(x).item() == 1014


@pytest.mark.parametrize(
    ("error", "message", "x"),
    [
        (TypeError, "x must be float16 or float32, not float64: tabled does not", torch.ones(4, 10).double()),
        (ValueError, r"x.shape\[-1\] must be at most 20, not 21", torch.ones(4, 21)),
        (ValueError, "x has more than 8 rows", torch.ones(9, 10)),
    ],
)
def test_a_call_that_no_row_serves_blames_an_argument(error, message, x):
    with pytest.raises(error, match=message):
        which(x)


def test_a_table_names_only_parameters():
    with pytest.raises(ValueError, match=r"its table names 'print\(1\) or x', which is not a parameter"):

        @jitops.op(Table({"DTYPE": Dtype("print(1) or x")}, TABLE.rows))
        def other(x: Tensor) -> None: ...


def test_a_table_is_data():
    facts, rows = pickle.loads(pickle.dumps((TABLE.facts, TABLE.rows)))
    assert facts == TABLE.facts and [row.when for row in rows] == [row.when for row in TABLE.rows]


@pytest.mark.parametrize("by_table", [False, True])
def test_an_op_may_have_any_number_of_variants(by_table):
    variants = {"DTYPE": ["float32"], "WIDTH": range(10**12)}
    module = jitops.load_inline(
        "wide", SOURCE, language="cpp", variants=variants, defines={"BASE": 0, "LONGEST": 9}
    )
    table = Table({"DTYPE": Dtype("x"), "WIDTH": Value("mode")}, [module])
    chooser = None if by_table else lambda x, bias, mode: (x.dtype, mode)

    @jitops.op(table if by_table else module, variant=chooser, export="which")
    def wide(x: Tensor, bias: Tensor | None, mode: int) -> Tensor:
        return x.new_empty(1, dtype=torch.int64)

    assert wide(torch.ones(1), None, 10**9).item() == 10**9 + 4
    with pytest.raises((TypeError, ValueError), match="does not support DTYPE=float32,WIDTH=-1"):
        wide(torch.ones(1), None, -1)
