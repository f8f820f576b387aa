import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint4.generation.sampling import NOT_FINITE, Sampler

ODDS = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), [0, 1, 0, 0, 0]),
        (Sampler(1e-9), [0, 1, 0, 0, 0]),
        (Sampler(1.0), ODDS),
        (Sampler(0.5), ODDS**2),
        (Sampler(1.0, top_k=2), [0, 4, 0, 3, 0]),
        (Sampler(1.0, top_k=99), ODDS),
        (Sampler(1.0, top_k=10**20), ODDS),
        (Sampler(1.0, top_p=0.8), [0, 4, 0, 3, 1.5]),
        (Sampler(1.0, top_k=2, top_p=0.5), [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies(sampler, weights):
    tokens = sampler.with_key(jax.random.key(0))(jnp.asarray(np.tile(np.log(ODDS), (20_000, 1))), 0)
    found, expected = np.bincount(tokens, minlength=5) / 20_000, weights / np.sum(weights)
    np.testing.assert_allclose(found, expected, atol=0.012)
    assert not found[expected == 0].any()


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0)])
def test_one_nan_among_many_logits_is_flagged(sampler):
    logits = np.zeros((2, 8192), np.float32)
    logits[0, 5000], logits[1, 7] = np.nan, 99
    assert sampler.with_key(jax.random.key(0))(jnp.asarray(logits), 0).tolist() == [NOT_FINITE, 7]


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}, {"top_p": 2}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Sampler(**bad)
