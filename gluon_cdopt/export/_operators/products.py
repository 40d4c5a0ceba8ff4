"""Products of matrices and of tensors."""

from __future__ import annotations

import string

from .._builder import Builder, Tensor
from .._graph import Node
from .registry import converts
from .reshaping import as_list, with_legacy_rank


@converts("FullyConnected")
def _dense(builder: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if node.option("flatten", True):
        x = builder.add("Flatten", x, axis=1)
    if bias is not None and node.inputs[2].rank > 1:  # A sparse bias is a column.
        bias = builder.reshape(bias, [-1])
    if node.outputs[0].rank == 2:
        return builder.add("Gemm", x, weight, bias, transB=1)
    product = builder.add("MatMul", x, builder.add("Transpose", weight, perm=[1, 0]))
    return product if bias is None else product + bias


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@converts("batch_dot", "_npi_matmul", "_linalg_gemm2", "_linalg_gemm")
def _matrix_product(
    builder: Builder, node: Node, a: Tensor, b: Tensor, addend: Tensor | None = None
) -> Tensor:
    if node.axis(-2) != -2 % node.inputs[0].rank:
        raise NotImplementedError("only a product over the last two axes converts")
    if node.option("transpose_a"):
        a = builder.swap_axes(a, node.inputs[0].rank, -1, -2)
    if node.option("transpose_b"):
        b = builder.swap_axes(b, node.inputs[1].rank, -1, -2)
    product = _scaled(builder.add("MatMul", a, b), node.option("alpha", 1))
    return product if addend is None else product + _scaled(addend, node.option("beta", 1))


@converts("_linalg_syrk")
def _gram_matrix(builder: Builder, node: Node, x: Tensor) -> Tensor:
    transposed = builder.swap_axes(x, node.inputs[0].rank, -1, -2)
    factors = (transposed, x) if node.option("transpose") else (x, transposed)
    return _scaled(builder.add("MatMul", *factors), node.option("alpha", 1))


def _contract(
    builder: Builder, node: Node, a: Tensor, b: Tensor, a_axes: list[int], b_axes: list[int]
) -> Tensor:
    """NumPy's tensordot."""
    a_rank, b_rank = (x.rank for x in node.inputs)
    a_axes = [axis % a_rank for axis in a_axes]
    b_axes = [axis % b_rank for axis in b_axes]
    if a_axes == [a_rank - 1] and b_axes == [0] and b_rank <= 2:
        product = builder.add("MatMul", a, b)
    else:
        a_letters = list(string.ascii_lowercase[:a_rank])
        b_letters = list(string.ascii_lowercase[a_rank : a_rank + b_rank])
        for a_axis, b_axis in zip(a_axes, b_axes):
            b_letters[b_axis] = a_letters[a_axis]
        letters = a_letters + b_letters
        kept = [letter for letter in letters if letters.count(letter) == 1]
        equation = f"{''.join(a_letters)},{''.join(b_letters)}->{''.join(kept)}"
        product = builder.add("Einsum", a, b, equation=equation)
    return with_legacy_rank(builder, node, product, a_rank + b_rank - 2 * len(a_axes))


@converts("dot")
def _legacy_dot(builder: Builder, node: Node, a: Tensor, b: Tensor) -> Tensor:
    a_axis = 0 if node.option("transpose_a") else -1
    b_axis = -1 if node.option("transpose_b") else 0
    return _contract(builder, node, a, b, [a_axis], [b_axis])


@converts("_np_dot")
def _numpy_dot(builder: Builder, node: Node, a: Tensor, b: Tensor) -> Tensor:
    if any(x.rank == 0 for x in node.inputs):
        return a * b
    return _contract(builder, node, a, b, [-1], [max(node.inputs[1].rank - 2, 0)])


@converts("_npi_tensordot")
def _tensordot(builder: Builder, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return _contract(
        builder, node, a, b, as_list(node.option("a_axes_summed")), as_list(node.option("b_axes_summed"))
    )


@converts("_npi_tensordot_int_axes")
def _tensordot_by_count(builder: Builder, node: Node, a: Tensor, b: Tensor) -> Tensor:
    count = node.option("axes")
    return _contract(builder, node, a, b, list(range(-count, 0)), list(range(count)))


@converts("_npi_einsum")
def _einsum(builder: Builder, node: Node, *operands: Tensor) -> Tensor:
    return builder.add("Einsum", *operands, equation=node.attrs["subscripts"].replace(" ", ""))


def _attention_heads(builder: Builder, node: Node, projections: Tensor, part: int) -> Tensor:
    """The queries (`part` 0), keys (1) or values (2), with shape (batch * heads, time, width).

    `projections` has shape (time, batch, heads * 3 * width).
    """
    rows = builder.length(projections, 1) * node.option("heads")
    parts = builder.reshape(projections, [0, rows, 3, -1])
    return builder.swap_axes(builder.add("Gather", parts, builder.constant(part), axis=2), 3, 0, 1)


@converts("_contrib_interleaved_matmul_selfatt_qk")
def _attention_scores(builder: Builder, node: Node, projections: Tensor) -> Tensor:
    queries = _attention_heads(builder, node, projections, 0)
    keys = _attention_heads(builder, node, projections, 1)
    scores = builder.add("MatMul", queries, builder.swap_axes(keys, 3, 1, 2))
    return scores / builder.add("Sqrt", builder.length(keys, 2).astype(keys.dtype))


@converts("_contrib_interleaved_matmul_selfatt_valatt")
def _attended_values(builder: Builder, node: Node, projections: Tensor, attention: Tensor) -> Tensor:
    mixed = builder.add("MatMul", attention, _attention_heads(builder, node, projections, 2))
    return builder.reshape(builder.swap_axes(mixed, 3, 0, 1), [0, builder.length(projections, 1), -1])


@converts("_linalg_syevd", "_npi_eig", "_npi_eigh", "_npi_eigvals", "_npi_eigvalsh")
def _eigendecomposition(builder: Builder, node: Node, x: Tensor) -> Tensor:
    raise NotImplementedError("ONNX has no eigendecomposition")
