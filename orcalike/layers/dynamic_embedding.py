"""An embedding for raw ids."""

from typing import Any

from orcalike.embeddings import updates
from orcalike.embeddings.access import current_access
from orcalike.embeddings.dynamic import DynamicTable
from orcalike.embeddings.hashing import distribution_of, first_vectors
from orcalike.embeddings.marked import length_of
from orcalike.errors import ArgumentError, ModelError
from orcalike.layers.stored_rows import RowsAsWeight, load_rows, save_rows
from orcalike.patches.keras.api import KERAS_3
from orcalike.patches.tensorflow import is_tape_recording
from orcalike.utils.checks import check_int
from orcalike.utils.lazy_tf import Tensor, tf

keras = KERAS_3.keras


@keras.saving.register_keras_serializable("orcalike")
class IsId(keras.Operation):  # type: ignore[name-defined]
    """A mask, as a node of a model's graph. Keras's `not_equal` takes no strings."""

    def __init__(self, mask_value: int | str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.mask_value = mask_value

    def call(self, ids: Tensor) -> Tensor:
        return tf.not_equal(ids, self.mask_value)

    def compute_output_spec(self, ids: Any) -> Any:
        return keras.KerasTensor(ids.shape, "bool")


@keras.saving.register_keras_serializable("orcalike")
class DynamicEmbedding(keras.layers.Layer):  # type: ignore[name-defined]
    """Turns raw int64 or string ids into vectors, with no vocabulary and no collisions.

    The table gains a row for each id that training meets, and its rows are divided among the
    workers. An id without a row gets a vector of zeros. It is a layer of Keras 3, and works in a
    plain `model.fit` too.

    Args:
        output_dim: The number of values in a vector.
        min_count: How often training must have met an id before that gets a row. Every occurrence
            counts, in every epoch.
        embeddings_initializer: RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or a
            Constant number, or Keras's name for one. An id's first vector depends only on the
            initializer's seed and the id.
        mask_value: An id that stands for padding, such as 0 or `""`. It never gets a row, and the
            following layers get a mask.
        **kwargs: The arguments of every Keras layer, such as `name`.

    Raises:
        ArgumentError: An argument has a value or a type that cannot be used.

    Example:
        >>> user = keras.Input((), dtype="string", name="user")
        >>> vector = DynamicEmbedding(32, min_count=2, name="users")(user)
    """

    def __init__(
        self,
        output_dim: int,
        min_count: int = 1,
        embeddings_initializer: Any = "uniform",
        mask_value: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_dim = check_int("output_dim", output_dim)
        self.min_count = check_int("min_count", min_count)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        if mask_value is not None and not isinstance(mask_value, str):
            mask_value = check_int("mask_value", mask_value, minimum=-(2**63))
        self.mask_value = mask_value
        if self.variable_dtype not in ("float32", "float64"):
            raise ArgumentError(
                f"A DynamicEmbedding cannot keep its rows in {self.variable_dtype}. Pass "
                '`dtype="float32"`, or use a mixed policy.'
            )
        self.autocast = False
        self.supports_jit = False
        self.supports_masking = mask_value is not None
        self._distribution = distribution_of(self.embeddings_initializer)
        self.build()  # at once, since no weight depends on the input

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        KERAS_3.check_version()
        updates.install()
        seed = getattr(self.embeddings_initializer, "seed", 0)
        self.anchor = self.add_weight((1, self.output_dim), "zeros", autocast=False, name="anchor")
        # A weight, so that ids which appear after a restart get the vectors that they would have.
        self.seed = self.add_weight((), "zeros", "int64", trainable=False, name="seed")
        self.seed.assign(check_int("The initializer's `seed`", seed, minimum=0))
        self.dynamic_table = self.anchor.dynamic_table = DynamicTable(
            self.name, self.anchor, self._first_vectors, self.min_count, self.mask_value
        )
        self.rows = RowsAsWeight(self.dynamic_table)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values, training))
        table = self.dynamic_table
        access = current_access()
        self._check_ids(inputs)
        ids = tf.reshape(inputs if inputs.dtype == tf.string else tf.cast(inputs, tf.int64), [-1])
        # A gradient tape counts as training, since many a `compute_loss` passes no flag.
        learns = self.trainable and access.may_learn and (training is True or is_tape_recording())
        table.has_learned |= learns
        vectors, addresses = access.look_up(table, ids, learns=learns)
        self._index = table.rows.index  # by which an export finds it
        have_rows = learns and self.min_count == 1 and self.mask_value is None
        vectors = self._with_gradient(vectors, addresses, have_rows=have_rows)
        vectors = tf.reshape(vectors, tf.concat([tf.shape(inputs), [self.output_dim]], 0))
        vectors = tf.ensure_shape(vectors, inputs.shape.concatenate([self.output_dim]))
        return tf.cast(vectors, self.compute_dtype)

    def _with_gradient(self, vectors: Tensor, addresses: Tensor, *, have_rows: bool) -> Tensor:
        table = self.dynamic_table

        def slices(upstream: Tensor) -> tuple[Any, None]:
            values = tf.convert_to_tensor(upstream)
            indices = addresses
            if not have_rows:
                known = tf.where(addresses >= table.size)[:, 0]
                values = tf.gather(values, known)
                indices = tf.gather(addresses, known)
            shape = tf.stack([length_of(table.rows.values), self.output_dim])
            return tf.IndexedSlices(values, indices, shape), None

        attach = tf.custom_gradient(lambda _, given: (tf.identity(given), slices))
        return attach(tf.convert_to_tensor(self.anchor), vectors)

    def _first_vectors(self, ids: Tensor) -> Tensor:
        seed = tf.convert_to_tensor(self.seed)
        vectors = first_vectors(ids, seed, self.output_dim, self._distribution)
        return tf.cast(vectors, self.variable_dtype)

    def _check_ids(self, inputs: Any) -> None:
        dtype = tf.as_dtype(inputs.dtype)
        is_text = dtype == tf.string
        is_sparse = isinstance(inputs, tf.SparseTensor) or getattr(inputs, "sparse", False)
        if is_sparse or not (is_text or dtype.is_integer):
            raise ModelError(
                f"The DynamicEmbedding {self.name!r} takes integer or string ids, and got "
                f"{'a sparse tensor' if is_sparse else dtype.name}. Declare its input as "
                '`keras.Input(shape, dtype="int64")`, or with `dtype="string"`.'
            )
        if self.mask_value is not None and isinstance(self.mask_value, str) != is_text:
            raise ModelError(
                f"The DynamicEmbedding {self.name!r} gets {dtype.name} ids, so its `mask_value` "
                f"cannot be {self.mask_value!r}."
            )

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if self.mask_value is None or isinstance(inputs, tf.RaggedTensor):
            return None
        return IsId(self.mask_value)(inputs)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        self._check_ids(inputs)
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) else {}
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def save_own_variables(self, store: Any) -> None:
        store["seed"] = self.seed.numpy()
        save_rows(self.dynamic_table.contents(), store)

    def load_own_variables(self, store: Any) -> None:
        self.dynamic_table.set_contents(load_rows(store, self.dynamic_table), keeps_slots=False)
        self.seed.assign(store["seed"][()])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "output_dim": self.output_dim,
            "min_count": self.min_count,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "mask_value": self.mask_value,
        }
