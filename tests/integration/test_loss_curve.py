"""Training on one worker takes the same steps as in the released commit, given the same data, seed and step count."""

import numpy as np
import pytest
from support import format_1


@pytest.mark.parametrize("recipe", format_1.LOSS_CURVE_OPTIONS)
def test_losses_and_learning_rates_equal_the_stored_curve(recipe, tmp_path):
    format_1.extract_fixtures(tmp_path, "data")
    expected = format_1.read_json(format_1.FIXTURE_DIRECTORY / "loss_curves.json")[recipe]

    with format_1.force_cpu_float32(), format_1.record_steps() as history:
        format_1.run_train(tmp_path, "run", recipe=recipe, **format_1.LOSS_CURVE_OPTIONS[recipe])

    np.testing.assert_allclose(history.learning_rates, expected["learning_rates"], rtol=1e-6)
    np.testing.assert_allclose(history.losses, expected["losses"], rtol=format_1.LOSS_TOLERANCE)
