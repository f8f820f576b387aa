import jax
import numpy as np

from jaxint4.ops.recurrent import convolve, delta_rule, runs_of

TIME = 150  # three chunks
SEGMENTS = np.stack([np.repeat([4, 1, 4], [64, 2, 84]), np.zeros(TIME, int)])


def operands():
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 2, TIME, 3, 8))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    rest = rng.normal(size=(2, TIME, 3, 5)), -rng.exponential(0.1, (2, TIME, 3))
    return list(map(np.float32, (q, k, *rest, rng.uniform(size=(2, TIME, 3)))))


def token_by_token(q, k, v, log_decay, rate, segments):
    mixed = np.zeros(v.shape)
    for row, head in np.ndindex(2, 3):
        for t in range(TIME):
            at = row, t, head
            if t == 0 or segments[row, t] != segments[row, t - 1]:
                state = np.zeros((8, 5))
            state = state * np.exp(log_decay[at])
            state = state + rate[at] * np.outer(k[at], v[at] - k[at] @ state)
            mixed[at] = q[at] @ state
    return mixed


def test_the_delta_rule_starts_afresh_in_each_packed_example():
    found, _ = jax.jit(delta_rule)(*operands(), None, runs_of(SEGMENTS), None)
    np.testing.assert_allclose(found, token_by_token(*operands(), SEGMENTS), atol=1e-4)


def test_padding_leaves_the_state_for_the_next_token():
    valid, run = np.arange(100) < np.array([[70], [100]]), jax.jit(delta_rule)
    _, state = run(*(a[:, :100] for a in operands()), None, None, valid)
    found, _ = run(*(a[[0, 1], [70, 100], None] for a in operands()), state, None, None)
    wanted = token_by_token(*operands(), 0 * SEGMENTS)[[0, 1], [70, 100]]
    np.testing.assert_allclose(found[:, 0], wanted, atol=1e-4)


def test_a_convolution_stops_at_an_example_and_remembers_no_padding():
    x, taps = np.float32([[1, 2, 3, 4, 5]])[..., None], np.float32([[100, 10, 1]])
    packed, _ = convolve(x, taps, None, runs_of(np.array([[7, 7, 7, 3, 3]])), None)
    assert packed.ravel().tolist() == [1, 12, 123, 4, 45]
    _, history = convolve(x, taps, None, None, np.arange(5)[None] < 3)
    assert convolve(x[:, 4:], taps, history, None, None)[0].item() == 235
