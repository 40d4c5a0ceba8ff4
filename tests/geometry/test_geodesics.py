"""`dist`, `expmap` and `logmap`, on every manifold that has them."""

from gluon_cdopt import manifolds
from gluon_cdopt.manifolds import Lorentz, Oblique, PoincareBall, PositiveDefinite
from tests.geometry import formulas
from tests.geometry.formulas import GEODESICS
from tests.geometry.support import Calls, differentiated, every_method, every_space, points, space, tangents
from tests.support import TOLERANCE, array, assert_close, assert_current_kind, assert_gradient, numpy

import mxnet as mx
import numpy as np
import pytest

hyperbolic = pytest.mark.parametrize("cls", [Lorentz, PoincareBall])


def test_every_manifold_with_geodesics_is_tested():
    assert {cls for cls in vars(manifolds).values() if hasattr(cls, "expmap")} == set(GEODESICS)


@every_space
@every_method
@pytest.mark.parametrize("leading", [((2, 1), (3,)), ((), (2,))], ids=str)
def test_values_and_gradients_broadcast(cls, method, leading, mode, hybrid, dtype):
    x, y = (points(cls, *axes) for axes in leading)
    if method == "expmap":  # Any vector will do, since only its tangent part counts.
        y = np.random.uniform(-0.3, 0.3, y.shape)
    x, y = numpy(array(x, dtype)), numpy(array(y, dtype))
    result, head, gradients = differentiated(getattr(space(cls, 9), method), [x, y], hybrid, dtype)
    assert_current_kind(result)
    assert (result.dtype, result.ctx) == (np.dtype(dtype), mx.cpu(1))
    formula = getattr(GEODESICS[cls], method)
    assert_close(result, formula(x, y), TOLERANCE[dtype])
    limit = max(TOLERANCE[dtype], 1e-7)
    assert_gradient(gradients[0], lambda x: np.vdot(head, formula(x, y)), x, limit)
    assert_gradient(gradients[1], lambda y: np.vdot(head, formula(x, y)), y, limit)


@every_space
def test_logmap_undoes_expmap_at_a_real_width(cls, dtype):
    manifold, x, y = space(cls, 5, width=64), points(cls, 5, width=64), points(cls, 5, width=64)
    x, y, limit = array(x, dtype), array(y, dtype), 10 * TOLERANCE[dtype]
    v = manifold.logmap(x, y)
    assert_close(v, GEODESICS[cls].tangent(numpy(x), numpy(v)), limit)
    assert_close(manifold.expmap(x, v), y, limit)
    middle = manifold.expmap(x, v / 2)
    assert_close(manifold.C(middle), np.zeros(manifold.C(middle).shape), limit)
    assert_close(manifold.dist(x, middle), manifold.dist(x, y) / 2, limit)
    assert_close(manifold.dist(middle, y), manifold.dist(x, y) / 2, limit)


@every_space
def test_a_point_is_at_zero_from_itself_with_a_zero_gradient(cls, hybrid, dtype):
    x = points(cls, 4)
    result, _, gradients = differentiated(space(cls).dist, [x, x], hybrid, dtype)
    assert not numpy(result).any() and not np.any(gradients)


def centre(cls):
    return {Oblique: [1, 0, 0], Lorentz: [0.5**0.5, 0, 0], PoincareBall: [0, 0, 0]}.get(cls, np.eye(3))


@every_space
@pytest.mark.parametrize("method", ["expmap", "logmap"])
def test_where_nothing_moves_the_derivative_is_the_identity(cls, method, hybrid, dtype):
    x = np.stack([centre(cls), points(cls)])
    second, expected = (0 * x, x) if method == "expmap" else (x, 0 * x)
    result, head, gradients = differentiated(getattr(space(cls), method), [x, second], hybrid, dtype)
    assert_close(result, expected, TOLERANCE[dtype])
    direction = tangents(cls, x)
    slopes = [np.vdot(gradient, direction) for gradient in gradients]
    signs = [1, 1] if method == "expmap" else [-1, 1]
    assert_close(slopes, np.multiply(signs, np.vdot(head, direction)), TOLERANCE[dtype])


@every_space
def test_close_points_keep_their_digits_in_float32(cls):
    x, manifold = points(cls, 20), space(cls)
    x, y = array(x), array(manifold.expmap(x, 1e-2 * tangents(cls, x)))
    for method in "dist", "logmap":
        expected = getattr(GEODESICS[cls], method)(numpy(x), numpy(y))
        assert_close(getattr(manifold, method)(x, y), expected, 2e-6 * np.abs(numpy(x)).max())


@every_space
@every_method
def test_single_points_in_any_kind_of_array(cls, method, mode):
    x, y, ours = points(cls), points(cls), getattr(space(cls), method)
    expected = getattr(GEODESICS[cls], method)(x, y)
    assert type(ours(x, y.tolist())) is np.ndarray
    assert_close(ours(x, y.tolist()), expected)
    expected = expected if mode == "np" else np.atleast_1d(expected)
    for result in ours(x, array(y, ctx=mx.cpu(1))), ours(x.tolist(), y.tolist()):
        assert_current_kind(result)
        assert_close(result, expected)


@every_space
@every_method
def test_arguments_that_do_not_fit_are_refused(cls, method):
    ours, point = getattr(space(cls), method), space(cls).var_shape
    wide, narrow = (*point[:-1], 4), (*point[:-1], 1)
    for shapes in (wide, wide), (point, narrow), ((2, *point), (4, *point)):
        with pytest.raises(ValueError, match=rf"{method} of {cls.__name__}.* needs shapes \(..., 3"):
            ours(*map(np.ones, shapes))
    graph = Calls(ours)
    graph.hybridize()
    for shapes in (wide, wide), (point, narrow):
        with pytest.raises(mx.MXNetError):
            graph(*map(mx.nd.ones, shapes))
    with pytest.raises(ValueError, match="empty"):
        ours(np.ones((0, *point)), np.ones(point))
    with pytest.raises(TypeError, match="cannot mix a symbol with an array"):
        ours(mx.sym.var("x"), np.ones(point))


@every_space
@every_method
def test_gradients_accumulate_in_a_static_graph(cls, method):
    values, ours = [points(cls, 4), points(cls, 4)], getattr(space(cls), method)
    _, head, expected = differentiated(ours, values)
    block, arguments = Calls(ours), [array(value, "float64") for value in values]
    block.hybridize(static_alloc=True, static_shape=True)
    for argument in arguments:
        argument.attach_grad("add")
    for _ in range(3):
        with mx.autograd.record():
            result = block(*arguments)
        result.backward(array(head, "float64"))
    for argument, gradient in zip(arguments, expected):
        assert_close(argument.grad, 3 * gradient, 1e-10)


@hyperbolic
def test_the_trainers_step_ends_where_expmap_does(cls):
    x, gradient, manifold = points(cls, 6), np.random.standard_normal((6, 3)), space(cls, 6)
    if cls is Lorentz:
        flipped = gradient * [-1, 1, 1]
        direction = flipped + 2 * GEODESICS[cls].product(x, flipped) * x
    else:
        direction = gradient / formulas.conformal_factor(x, 2) ** 2
    end = manifold.cap_step(x, x - 0.3 * manifold.riemannian_gradient(x, gradient), 100)
    assert_close(end, manifold.expmap(x, -0.3 * direction), 1e-12)


def test_opposite_points_of_a_sphere(dtype):
    x = points(Oblique, 4)
    result, _, gradients = differentiated(Oblique(3).dist, [x, -x], dtype=dtype)
    assert_close(result, np.full(4, np.pi), TOLERANCE[dtype])
    assert np.isfinite(gradients).all()
    assert np.isnan(numpy(Oblique(3).logmap(array(x, dtype), array(-x, dtype)))).all()
    nearly = Oblique(2).logmap(array([1, 0], dtype), array([-np.cos(1e-3), np.sin(1e-3)], dtype))
    assert_close(nearly, [0, np.pi - 1e-3], 1e-4)


@every_method
def test_a_point_outside_the_set_gives_nan(method, hybrid):
    outside = {PoincareBall: [0, 0.8, 0], PositiveDefinite: np.diag([1, 2, -0.01]), Oblique: np.zeros(3)}
    for cls, wrong in outside.items():
        ours, right = getattr(space(cls), method), points(cls, 2)
        mixed = np.stack([wrong, points(cls)])
        for values in [[mixed, right]] if method == "expmap" else [[mixed, right], [right, mixed]]:
            result = numpy(differentiated(ours, values, hybrid)[0])
            assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


def test_long_geodesics_stop_short_of_the_rim(hybrid, dtype):
    ball, radius = space(PoincareBall), 0.5**0.5
    x = np.outer([0, 0.5, 1 - 1e-5], [0.6, 0.8, 0]) * radius
    for direction in [0.6, 0.8, 0], [-0.6, -0.8, 0], [0, 0, 1]:
        end, _, gradients = differentiated(ball.expmap, [x, 1e4 * np.array([direction] * 3)], hybrid, dtype)
        assert_close(np.linalg.norm(numpy(end), axis=1), np.full(3, (1 - 1e-5) * radius), 3e-7)
        assert np.isfinite(gradients).all()


@hyperbolic
def test_there_and_back_far_from_the_centre_in_float32(cls):
    """Nine radii out, where the textbook's formulas have no digit left, rounding moves a point by 1e-3."""
    manifold, start = space(cls), np.array([centre(cls)], float)
    x = manifold.expmap(start, np.array([[0, 0.6, 0.8]]) * 9 / 2**0.5 / (1 if cls is Lorentz else 2))
    y = manifold.expmap(x, manifold.logmap(x, start) / 9)
    v = manifold.logmap(array(x), array(y))
    assert_close(manifold.dist(array(x), array(y)), [0.5**0.5], 2e-3)
    assert manifold.dist(numpy(manifold.expmap(array(x), v)), y) < 5e-3


def test_expmap0_and_logmap0_are_those_at_the_centre(mode, hybrid, dtype):
    ball, x = space(PoincareBall), np.vstack([np.zeros(3), points(PoincareBall, 4)])
    vectors, head, (gradient,) = differentiated(ball.logmap0, [x], hybrid, dtype)
    assert_close(vectors[1:], GEODESICS[PoincareBall].logmap(np.zeros(3), x[1:]), TOLERANCE[dtype])
    assert_close(gradient[0], head[0], TOLERANCE[dtype])
    assert_close(differentiated(ball.expmap0, [numpy(vectors)], hybrid, dtype)[0], x, TOLERANCE[dtype])


def test_the_margin_of_expmap0():
    assert_close(PoincareBall(2, curvature=4).expmap0([0, 1e4], margin=0.1), [0, 0.45])
    for margin in 0, 1e-6, 1:
        with pytest.raises(ValueError, match="margin must be"):
            PoincareBall(2).expmap0([0, 1], margin)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_ill_conditioned_covariances_in_float32(scale):
    samples = np.random.standard_normal((2, 10, 12, 5))
    x, y = formulas.reeig(formulas.covariance_pooling(samples.reshape(20, 12, 5))).reshape(2, 10, 12, 12) / 3
    # This is what a few roundings of the input can do to the logarithm of its smallest eigenvalue.
    limit = 4 * np.finfo("float32").eps * np.linalg.cond([x, y]).max()
    x, y = array(x), array(scale * y)
    for method in "dist", "logmap":
        expected = getattr(GEODESICS[PositiveDefinite], method)(numpy(x), numpy(y))
        assert_close(getattr(PositiveDefinite((12, 12)), method)(x, y), expected, limit)


@every_method
def test_matrices_with_repeated_eigenvalues(method, hybrid):
    x, y, formula = 2 * np.eye(3), np.diag([1.0, 1.0, 3.0]), getattr(GEODESICS[PositiveDefinite], method)
    _, head, gradients = differentiated(getattr(PositiveDefinite((3, 3)), method), [x, y], hybrid)
    assert_gradient(gradients[0], lambda x: np.vdot(head, formula(x, y)), x, 1e-7)
    assert_gradient(gradients[1], lambda y: np.vdot(head, formula(x, y)), y, 1e-7)


@pytest.mark.parametrize("shape", [(3,), (2, 1, 3), (2, 6, 3)])
def test_a_graph_does_not_broadcast_rows_to_a_matrix(shape):
    block = Calls(PositiveDefinite((3, 3)).expmap)
    block.hybridize()
    with pytest.raises(mx.MXNetError):
        block(mx.nd.eye(3), mx.nd.ones(shape)).asnumpy()


def test_between_opposite_directions_logmap_is_right_or_nan(dtype):
    sphere = Oblique(3)
    x = np.concatenate([np.random.standard_normal((200, 3)), np.ones((1, 3))]).astype(dtype)
    vectors = sphere.logmap(x, -3 * x)
    is_number = ~np.isnan(vectors).all(axis=1)
    assert np.abs(sphere.dist(sphere.expmap(x, vectors), -x)[is_number]).max(initial=0) < 1e-2
    assert np.isfinite(sphere.logmap(x, -x + 0.01 * np.roll(x, 1, axis=1) * [1, -1, 1])).all()


def test_a_graph_takes_integers(mode):
    block = Calls(Oblique(2).dist)
    block.hybridize()
    assert_close(block(array([[3, 4]], "int32"), array([[-4, 3]], "int32")), [np.pi / 2])
