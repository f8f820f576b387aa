import numpy as np
import pytest
from scipy.special import log_softmax

import jaxint4 as j4

TOKENS = np.random.default_rng(0).integers(3, 259, 330)


def test_matches_numpy_with_a_short_last_window(int4_model, float_model):
    windows = TOKENS[:200], TOKENS[200:]
    ours, theirs = (
        log_softmax(np.vstack([np.asarray(model(w[None]))[0, :-1] for w in windows]), -1)
        for model in (int4_model, float_model)
    )
    targets = np.arange(328), np.hstack([window[1:] for window in windows])
    expected = {
        "tokens": 328,
        "perplexity": np.exp(-ours[targets].mean()),
        "kl": (np.exp(theirs) * (theirs - ours)).sum(-1).mean(),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).mean(),
        "reference_perplexity": np.exp(-theirs[targets].mean()),
    }
    found = j4.evaluate(int4_model, TOKENS, float_model, window=200)
    assert vars(found) == pytest.approx(expected, rel=1e-4)


def test_windows_may_be_given(float_model):
    found = j4.evaluate(float_model, TOKENS[None, :200])
    assert found == j4.evaluate(float_model, TOKENS[:200], window=200) and found.kl is None


@pytest.mark.parametrize(("tokens", "message"), [([5], "two tokens"), ([5, 999], "vocabulary")])
def test_bad_tokens_are_refused(float_model, tokens, message):
    with pytest.raises(ValueError, match=message):
        j4.evaluate(float_model, tokens)
