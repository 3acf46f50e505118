"""A Keras model's inputs, outputs, state and file, for Keras 3 and `tf_keras` alike."""
