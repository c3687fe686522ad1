"""The LoRA kernel, on every instruction set."""

import pytest

from tests.support.cpu import assert_close, back_ends, every_path
from tests.support.low_rank import low_rank_case


@every_path
@pytest.mark.parametrize(
    "case",
    [
        (1, 64, [48], 16),
        (16, 2101, [530, 7, 33], 5),
        (130, 37, [16, 0, 1100], 40),
        (9, 24, [10, 10, 10], 8, True),
        (4, 0, [20], 4),
    ],
    ids=str,
)
def test_each_token_gets_its_own_adapter(isa, dtype, case):
    for kernels in back_ends(isa, dtype):
        assert_close(*low_rank_case(kernels, *case))
