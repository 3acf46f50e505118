"""Runs small steps through XLA, where the user has left that open.

On a CPU it saves the fixed cost of each operation, if it gets the whole loop, which it cannot
where workers communicate. It gains nothing on large steps.

The choice follows from the model and the batch, never from a clock: XLA rounds differently, and a
seeded run must repeat exactly, also after a restart.
"""

import math
from collections.abc import Callable
from typing import Any

from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves, map_leaves

_MAX_MULTIPLICATIONS = 16_000_000  # a step and worker: its rows times the model's weights
_FEWEST_STEPS = 200  # an epoch, for the second of compiling to pay off
_BLOCK_STEPS = 32

# XLA treats these as TensorFlow does. It would draw other random numbers, drop an assertion, and
# accept an index or a class number that is out of range, where TensorFlow raises.
_SAFE_OPERATIONS = frozenset(
    """
    Abs Add AddN AddV2 All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp
    BiasAdd BiasAddGrad Bitcast BitwiseAnd BroadcastGradientArgs BroadcastTo Cast ClipByValue
    ConcatOffset ConcatV2 Const Cos Div DivNoNan DynamicStitch Elu EluGrad EnsureShape Equal Erf Exp
    ExpandDims Fill Floor FloorDiv FloorMod Greater GreaterEqual Identity IdentityN If
    InvertPermutation IsFinite LeakyRelu LeakyReluGrad LeftShift Less LessEqual Log Log1p LogSoftmax
    LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min Minimum Mul MulNoNan Neg NoOp
    NotEqual OnesLike Pack Pad Placeholder Pow Prod Range Rank ReadVariableOp RealDiv Reciprocal
    Relu ReluGrad Reshape Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Shape ShapeN Sigmoid
    SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus Split SplitV Sqrt
    SqrtGrad Square SquaredDifference Squeeze StatelessIf StopGradient StridedSlice Sub Sum Tanh
    TanhGrad Tile Transpose Unpack ZerosLike
    """.split()  # noqa: SIM905
)


def is_worth_trying(model: Model, spec: Any, rows: int, steps: int) -> bool:
    for part in leaves(spec):
        if not isinstance(part, tf.TensorSpec) or part.dtype == tf.string or None in part.shape[1:]:
            return False
    weights = sum(math.prod(variable.shape) for variable in model.trainable_variables)
    small = rows * weights <= _MAX_MULTIPLICATIONS
    return small and steps >= _FEWEST_STEPS and keras_api_of(model).leaves_jit_open(model)


def unsafe_operations(nodes: list[Any]) -> set[str]:
    # The gradient of a mean gathers from a shape, with indices that cannot be wrong.
    of_data = (n for n in nodes if not (n.op == "GatherV2" and "gradient_tape" in n.name))
    return {node.op for node in of_data} - _SAFE_OPERATIONS


def in_blocks(run_steps: Callable[..., Any], rows: int) -> Callable[..., Any]:
    """Like `run_steps`, for steps of `rows` rows. Data is padded to one size, to compile once."""
    capacity = _BLOCK_STEPS * rows

    @tf.function(autograph=False, jit_compile=True)
    def run_block(block: Any, count: Any, *numbers: Any) -> None:
        run_steps(block, tf.constant(0), count, rows, *numbers)

    def block_of(tensor: Any, start: Any) -> Any:
        part = tensor[start : start + capacity]
        padding = [[0, capacity - tf.shape(part)[0]]] + [[0, 0]] * (tensor.shape.rank - 1)
        return tf.ensure_shape(tf.pad(part, padding), [capacity, *tensor.shape[1:]])

    def run(data: Any, first: Any, stop: Any, _: Any, *numbers: Any) -> dict[str, Any]:
        def body(step: Any) -> tuple[Any]:
            block = map_leaves(lambda tensor: block_of(tensor, step * rows), data)
            run_block(block, tf.minimum(stop - step, _BLOCK_STEPS), *numbers)
            return (step + _BLOCK_STEPS,)

        tf.while_loop(lambda step: step < stop, body, (first,), parallel_iterations=1)
        return {}

    return run
