"""Lists the private names of Keras and TensorFlow that orcalike relies on, and checks them."""

import functools

from orcalike.errors import ModelError
from orcalike.utils.private_names import check_private_names

_LOOKUPS = {
    ":layers.Normalization": "_reduce_axis",
    ":layers.StringLookup": "_has_input_vocabulary _oov_start_index input_idf_weights",
    ":layers.IntegerLookup": "input_vocabulary",
    ":layers.TextVectorization": "_has_input_vocabulary _lookup_layer",
    ":callbacks.TensorBoard": "_log_write_dir _train_dir _val_dir",
}
# By package, and then by their module or class in it.
PRIVATE_NAMES = {
    "keras": {
        **_LOOKUPS,
        ":Model": "_compile_loss _flatten_layers _seed_generators",
        ":layers.BatchNormalization": "_moments _reduction_axes",
        ":layers.Embedding": "lora_enabled quantization_mode",
        ":optimizers.Optimizer": "_accumulated_gradients _iterations _trainable_variables apply",
        ".src.backend.common.global_state": "get_global_attribute set_global_attribute",
        ".src.ops.node:Node": "_keras_history",
        ".src.saving.object_registration": "GLOBAL_CUSTOM_NAMES GLOBAL_CUSTOM_OBJECTS",
    },
    "tf_keras": {
        **_LOOKUPS,
        ":Model": "_flatten_layers _is_compiled _jit_compile _steps_per_execution",
        ":layers.BatchNormalization": "_calculate_mean_and_var",
        ":layers.Dropout": "_non_trainable_weights _random_generator _trainable_weights",
        ":optimizers.Optimizer": "_learning_rate apply_gradients",
        ":optimizers.legacy.Optimizer": "_create_all_weights _hyper",
        ".src.backend": "PER_GRAPH_OBJECT_NAME_UIDS _USE_GENERATOR_FOR_RNG",
        ".src.backend:RandomGenerator": "_generator _maybe_init",
        ".src.engine.node:Node": "_keras_history",
        ".src.saving.object_registration": "_GLOBAL_CUSTOM_NAMES _GLOBAL_CUSTOM_OBJECTS",
    },
}
_TENSORFLOW_NAMES = {"tensorflow.python.eager.context:Context": "abort_collective_ops"}


@functools.cache
def check_keras_names(package: str) -> None:
    own = {package + home: names for home, names in PRIVATE_NAMES[package].items()}
    check_private_names(own | _TENSORFLOW_NAMES, ModelError)
