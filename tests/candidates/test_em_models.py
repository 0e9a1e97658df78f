"""`fit_em` on models with state and randomness, against loops written in their own libraries."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from sklearn.datasets import make_blobs

from jinforeg.candidates.em import fit_em

X, Y = make_blobs(50, n_features=3, centers=4, random_state=0)
X = np.float32(X)
SGD, KEY = optax.sgd(0.1, momentum=0.9), jax.random.key(0)
WEIGHTS = np.float32(np.random.default_rng(0).normal(size=(3, 4)))


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()


def assert_close(found, expected):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


class NnxNet(nnx.Module):
    def __init__(self):
        self.weights = nnx.Param(jnp.asarray(WEIGHTS))
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.2, rngs=nnx.Rngs(0))

    def __call__(self, X):
        return self.dropout(self.norm(X)) @ self.weights[...]


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    weights: jax.Array
    order: jax.Array  # Integers are not trained.

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(3, "rows", momentum=0.5, mode="batch")
        self.dropout = eqx.nn.Dropout(0.0)
        self.weights, self.order = jnp.asarray(WEIGHTS), jnp.asarray(np.array([2, 0, 1]))

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(x[self.order], state)
        return self.dropout(x, key=key) @ self.weights, state


def test_an_nnx_model_trains_as_in_its_own_loop():
    model = NnxNet()
    fit = fit_em(None, model, X, Y, SGD, n_steps=5, batch_size=None)
    np.testing.assert_array_equal(model.norm.mean[...], 0)  # The caller's model is as it was.

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(X)))(model))

    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    for _ in range(5):
        step(model, optimizer)
    kinds = nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngCount)
    assert_close(nnx.state(fit.params, kinds), nnx.state(model, kinds))


def test_an_equinox_model_trains_as_in_its_own_loop():
    model, state = eqx.nn.make_with_state(EquinoxNet)()
    fit = fit_em(None, model, X, Y, SGD, state=state, n_steps=5, batch_size=None)

    def loss(model, state):
        logits, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(X, state)
        return cross_entropy(logits), state

    @eqx.filter_jit
    def step(model, state, moments):
        gradient, state = eqx.filter_grad(loss, has_aux=True)(model, state)
        updates, moments = SGD.update(gradient, moments)
        return eqx.apply_updates(model, updates), state, moments

    moments = SGD.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(5):
        model, state, moments = step(model, state, moments)
    assert_close(*eqx.filter([(fit.params, fit.state), (model, state)], eqx.is_array))


def test_every_row_and_step_gets_its_own_key():
    def coin(params, x, key):
        return params + jnp.array([0, 10.0]) * jax.random.bernoulli(key)

    fit = fit_em(coin, np.zeros(2), X, np.zeros(50, int), optax.sgd(0.0), n_steps=200)
    heads = (fit.trace - np.log(2)) / (10 - np.log(2))
    assert heads.mean() == pytest.approx(0.5, abs=0.01)
    assert heads.std() == pytest.approx(0.5 / 256**0.5, rel=0.2)


def test_a_resumed_run_equals_an_unbroken_one():
    sets = np.eye(4)[Y] + np.eye(4)[np.random.default_rng(0).integers(4, size=50)] > 0
    call = {"apply": None, "params": NnxNet(), "X": X, "y": sets, "optimizer": SGD}
    call |= {"n_steps": 40, "batch_size": 16, "penalty": "fisher"}
    seen = []

    def validate(fit):
        fit.params.eval()  # This must not reach the run.
        seen.append(fit.step)
        return fit.step == 10 or 0.9

    whole = fit_em(**call)
    part = fit_em(**call, callback=validate, callback_every=5)
    saved = pickle.loads(pickle.dumps(part.checkpoint))
    for resume in part, saved:
        rest = fit_em(**call, resume=resume, callback=validate, callback_every=15)
        np.testing.assert_array_equal(rest.trace, whole.trace)
        np.testing.assert_array_equal(rest.params.weights[...], whole.params.weights[...])
        np.testing.assert_array_equal(rest.params.norm.var[...], whole.params.norm.var[...])
    assert seen == [5, 10, 15, 30, 40, 15, 30, 40]
    with pytest.raises(ValueError, match="another model"):
        fit_em(**call | {"optimizer": optax.adam(0.1)}, resume=part)
    with pytest.raises(ValueError, match="40 steps before resume"):
        fit_em(**call, resume=whole)


def through_nnx(layer, shaped):
    graph, state = nnx.split(layer)

    def apply(weights, x):
        return nnx.merge(graph, state, copy=True)(shaped(x)).ravel()[:3] @ weights

    return apply


def through_linen(weights, x):
    layer = linen.BatchNorm(use_running_average=False)
    return layer.init_with_output(KEY, x[None])[0][0] @ weights


def through_equinox(mode, shaped):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode=mode)
    batched = jax.vmap(layer, (0, None), (0, None), axis_name="batch")
    return lambda weights, x: batched(shaped(x), state)[0].ravel()[:3] @ weights


def image(x):
    return jnp.broadcast_to(x[None, None, None], (1, 2, 2, 3))


def batch_norm():
    return nnx.BatchNorm(3, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: through_nnx(batch_norm(), lambda x: x), "one row at a time"),
        (lambda: through_nnx(batch_norm(), lambda x: x[None]), "one row at a time"),
        (lambda: jax.jit(through_nnx(batch_norm(), image)), "one row at a time"),
        (lambda: through_equinox("batch", lambda x: x[None]), "one row at a time"),
        (lambda: through_equinox("ema", lambda x: image(x).swapaxes(1, 3)), "one row at a time"),
        (lambda: through_linen, "one row at a time"),
        (lambda: lambda w, x: jax.nn.standardize(x[None], axis=0)[0] @ w, "one row at a time"),
        (lambda: through_nnx(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), lambda x: x), "one mask"),
        (lambda: jax.jit(lambda w, x: eqx.nn.Dropout(0.5)(x, key=KEY) @ w), "one mask"),
        (lambda: lambda w, x, key: eqx.nn.Dropout(0.5)(x, key=KEY) @ w, "one mask"),
        (lambda: lambda w, x, key=KEY: eqx.nn.Dropout(0.5)(x, key=key) @ w, "one mask"),
    ],
)
def test_frozen_statistics_and_masks_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        fit_em(make(), WEIGHTS, X, Y, SGD)


def test_a_missing_state_and_an_unused_key_are_refused():
    with pytest.raises(ValueError, match="has state"):
        fit_em(None, eqx.nn.make_with_state(EquinoxNet)()[0], X, Y, SGD)
    with pytest.raises(ValueError, match="ignores its key"):
        fit_em(lambda w, x: x @ w, WEIGHTS, X, Y, SGD, augment=lambda key, x: x + 1)


def test_an_nnx_model_is_refused_on_single_rows():
    with pytest.raises(ValueError, match=r"fit_em\(None, model"):
        fit_em(lambda model, x: model(x[None])[0], NnxNet(), X, Y, SGD)
    with pytest.raises(ValueError, match="larger batches"):
        fit_em(None, NnxNet(), X, Y, SGD, batch_size=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: through_nnx(nnx.LayerNorm(3, rngs=nnx.Rngs(0)), lambda x: x),
        lambda: through_nnx(nnx.LayerNorm(3, rngs=nnx.Rngs(0)), lambda x: x[None]),
        lambda: through_nnx(nnx.GroupNorm(3, 1, rngs=nnx.Rngs(0)), image),
        lambda: through_nnx(nnx.view(batch_norm(), use_running_average=True), lambda x: x[None]),
        lambda: lambda w, x: eqx.nn.GroupNorm(1, 3)(x[:, None])[:, 0] @ w,
        lambda: lambda w, x: jax.vmap(eqx.nn.LayerNorm(3))(x[None])[0] @ w,
        lambda: lambda w, x: eqx.nn.LayerNorm((1, 3))(x[None])[0] @ w,
        lambda: lambda w, x: jax.nn.standardize(x[None].mean(axis=0)) @ w,
    ],
)
def test_layers_that_work_on_one_row_are_accepted(make):
    fit = jax.eval_shape(lambda: fit_em(make(), WEIGHTS, X, Y, SGD, batch_size=None))
    assert fit.params.shape == WEIGHTS.shape
