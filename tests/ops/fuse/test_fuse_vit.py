"""The example's ViT is the pretrained model."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "vit.py"
# Every 200th logit of ViTForImageClassification in transformers 5.27.1, for the image below.
TRANSFORMERS = [-1.5007, -2.1986, -0.9979, 3.8762, -1.0376]


def test_logits_are_those_of_transformers():
    pytest.importorskip("PIL")
    example = runpy.run_path(str(EXAMPLE))
    try:
        params = example["pretrained"]()
    except OSError:
        pytest.skip(f"{example['MODEL']} is not in the hub's cache")
    image = np.sin(np.arange(224 * 224 * 3, dtype=np.float32) / 50).reshape(1, 224, 224, 3)
    logits = jax.jit(example["ViT"]().apply)(params, image)
    np.testing.assert_allclose(logits[0, ::200], TRANSFORMERS, atol=1e-3)
