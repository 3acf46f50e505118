"""Lists the private names of Keras and TensorFlow that orcalike relies on, and checks them."""

import functools
from types import ModuleType
from typing import Any

from orcalike.errors import ModelError
from orcalike.patches.tools import check_private_names

# Where each Keras keeps what `register_keras_serializable` was given. Stored code has these keys.
REGISTRIES = {
    "keras.src.saving.object_registration": ("GLOBAL_CUSTOM_OBJECTS", "GLOBAL_CUSTOM_NAMES"),
    "tf_keras.src.saving.object_registration": ("_GLOBAL_CUSTOM_OBJECTS", "_GLOBAL_CUSTOM_NAMES"),
}
_IN_BOTH = {
    ":utils.FeatureSpace": "_is_adapted",
    ":layers.Normalization": "_reduce_axis",
    ":layers.StringLookup": "_has_input_vocabulary _oov_start_index input_idf_weights",
    ":layers.IntegerLookup": "input_vocabulary",
    ":layers.TextVectorization": (
        "_has_input_vocabulary _lookup_layer _output_mode _output_sequence_length _ragged"
    ),
    ":callbacks.TensorBoard": (
        "_global_train_batch _log_write_dir _should_trace _train_dir _val_dir"
    ),
}
# By package, and then by their module or class in it.
PRIVATE_NAMES = {
    "keras": {
        **_IN_BOTH,
        ":Variable": "_shape _value",
        ":Model": "_compile_loss _compile_metrics _flatten_layers _seed_generators",
        ".src.trainers.trainer:Trainer": "_resolve_auto_jit_compile",
        ":layers.Layer": "_non_trainable_variables",
        ":metrics.MeanMetricWrapper": "_fn _fn_kwargs",
        ".src.trainers.compile_utils:CompileLoss": "_flat_losses _user_loss_weights",
        ".src.trainers.compile_utils:CompileMetrics": "_flat_metrics _flat_weighted_metrics",
        ".src.trainers.compile_utils:CompileLoss.Loss": "_replace",
        ":activations.sigmoid": "_keras_logits",
        ":layers.BatchNormalization": "_moments _reduction_axes",
        ":layers.Embedding": "_embeddings lora_enabled quantization_mode",
        ":optimizers.Optimizer": (
            "_accumulated_gradients _iterations _learning_rate _model_variables_moving_average "
            "_trainable_variables _trainable_variables_indices _var_key apply _variables "
            "_apply_weight_decay _backend_apply_gradients _backend_update_step "
            "_clip_gradients _get_variable_index _use_weight_decay"
        ),
        ".src.backend.common.global_state": "get_global_attribute set_global_attribute",
        ".src.saving.saving_lib": "_model_from_config",
        ".src.utils.python_utils": "func_load",
        ".src.ops.node:Node": "_keras_history",
        ".src.saving.object_registration": "GLOBAL_CUSTOM_NAMES GLOBAL_CUSTOM_OBJECTS",
    },
    "tf_keras": {
        **_IN_BOTH,
        ".src.saving.serialization_lib": "SafeModeScope",
        ":Model": "_flatten_layers _is_compiled _jit_compile _steps_per_execution",
        ":layers.BatchNormalization": "_calculate_mean_and_var _fused_batch_norm",
        ":backend.sigmoid": "_keras_logits",
        ":layers.Layer": "_keras_mask",
        ":metrics.MeanMetricWrapper": "_fn",
        ".src.engine.compile_utils:LossesContainer": "_losses _user_loss_weights",
        ".src.engine.compile_utils:MetricsContainer": "_metrics _weighted_metrics",
        ".src.engine.compile_utils:Container": "_conform_to_outputs",
        ".src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3": "_loss_scale",
        ":layers.Dropout": "_non_trainable_weights _random_generator _trainable_weights",
        ":optimizers.Optimizer": "_built _index_dict _learning_rate _var_key apply_gradients",
        ":optimizers.legacy.Optimizer": "_create_all_weights _hyper",
        ".src.backend": "PER_GRAPH_OBJECT_NAME_UIDS _USE_GENERATOR_FOR_RNG",
        ".src.mixed_precision.policy": "_global_policy",
        ".src.engine.training:Model": "_test_counter _train_counter",
        ".src.backend:RandomGenerator": "_generator _maybe_init",
        ".src.saving.saving_lib": "deserialize_keras_object",
        ".src.utils.generic_utils": "func_load",
        ".src.engine.node:Node": "_keras_history",
        ".src.saving.object_registration": "_GLOBAL_CUSTOM_NAMES _GLOBAL_CUSTOM_OBJECTS",
    },
}
_TENSORFLOW_NAMES = {
    "tensorflow.python.eager.context": "_reset_context",
    "tensorflow.python.eager.record": "could_possibly_record",
    "tensorflow.python.eager.context:Context": "_initialized abort_collective_ops",
    "tensorflow:__internal__.function.Function": "_autograph _jit_compile",
    "tensorflow:random.Generator": "_prepare_key_counter",
}


def registries(module: ModuleType) -> tuple[dict[str, Any], dict[Any, str]]:
    """Keras's public registry has only the objects by their names, and not the reverse."""
    by_name, by_object = REGISTRIES[module.__name__]
    return getattr(module, by_name), getattr(module, by_object)


@functools.cache
def check_keras_names(package: str) -> None:
    own = {package + home: names for home, names in PRIVATE_NAMES[package].items()}
    check_private_names(own | _TENSORFLOW_NAMES, ModelError)
