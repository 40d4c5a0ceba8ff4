"""The layouts, against NumPy's own reshaping."""

from gluon_cdopt import transfers
from tests.support import array, assert_close

import numpy as np
import pytest

WEIGHT = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("triple", "weight", "variable"),
    [
        (transfers.per_output((2, 3, 4)), WEIGHT, WEIGHT.reshape(2, 12)),
        (transfers.per_output([2, 3, 4], axis=1), WEIGHT, WEIGHT.swapaxes(0, 1).reshape(3, 8)),
        (transfers.per_output(24), WEIGHT.ravel(), WEIGHT.reshape(1, 24)),
        (transfers.per_input((2, 3, 4)), WEIGHT, WEIGHT.swapaxes(0, 1).reshape(3, 8)),
        (transfers.row_major((2, 3, 4)), WEIGHT, WEIGHT.reshape(12, 2)),
        (transfers.row_major((6, 2, 2)), WEIGHT.reshape(6, 2, 2), WEIGHT.reshape(4, 6).T),
        (transfers.identity((2, 3, 4)), WEIGHT, WEIGHT),
    ],
)
def test_a_layout_and_its_inverse(triple, weight, variable, mode):
    weight_to_var, var_to_weight, var_shape = triple
    assert var_shape == variable.shape
    assert_close(weight_to_var(array(weight)), variable, 0)
    assert_close(var_to_weight(array(variable)), weight, 0)
