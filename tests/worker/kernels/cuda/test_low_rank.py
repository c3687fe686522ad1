"""The LoRA kernels."""

import pytest

from tests.support.gpu import assert_close
from tests.support.low_rank import low_rank_case


@pytest.mark.parametrize(
    "case",
    [
        (1, 64, [48], 16),
        (7, 1100, [130, 7, 33], 5),
        (70, 37, [16, 0], 72),
        (9, 24, [16] * 3, 8, True),
    ],
    ids=str,
)
def test_each_token_gets_its_own_adapter(kernels, case):
    assert_close(*low_rank_case(kernels, *case))
