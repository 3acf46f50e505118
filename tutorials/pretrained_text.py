"""Fine-tunes a pretrained text model from Hugging Face on a DataFrame of raw text.

It needs `pip install keras-hub huggingface_hub safetensors`, and downloads 90 MB. On a cluster,
every node must reach Hugging Face, or have the model in a directory that you name.

Usage: python tutorials/pretrained_text.py [PRESET_OR_DIRECTORY]
"""

import itertools
import sys

import keras
import keras_hub

import orcalike

THINGS = ["film", "plot", "acting", "music", "ending", "book"]
OPINIONS = {
    "liked": ["good", "great", "wonderful", "lovely", "superb", "fun", "excellent", "amazing"],
    "disliked": ["bad", "awful", "boring", "poor", "dreadful", "weak", "terrible", "horrible"],
}


def model_creator(config):
    model = keras_hub.models.TextClassifier.from_preset(config["preset"], num_classes=2)
    model.preprocessor.sequence_length = 12  # the task tokenizes the text itself
    model.compile(optimizer=keras.optimizers.Adam(1e-4))
    return model


def reviews(spark, words):
    rows = [
        (f"The {thing} was {word}.", opinion)
        for opinion, thing in itertools.product(OPINIONS, THINGS)
        for word in OPINIONS[opinion][words]
    ]
    return spark.createDataFrame(rows, ["text", "opinion"])


def main(preset="hf://sentence-transformers/all-MiniLM-L6-v2"):
    spark = orcalike.init().spark
    # The last two words of each kind are held out, so only pretraining can explain them.
    train, test = reviews(spark, slice(6)), reviews(spark, slice(6, None))

    est = orcalike.Estimator.from_keras(
        model_creator, config={"preset": preset}, classes=list(OPINIONS), num_workers=2, seed=0
    )
    est.fit(train, epochs=3, batch_size=12, feature_cols="text", label_cols="opinion")

    predicted = est.predict(test).select("text", "opinion", "predicted_label").toPandas()
    accuracy = (predicted["opinion"] == predicted["predicted_label"]).mean()
    print(predicted.iloc[::5], f"Accuracy on unseen words: {accuracy:.0%}", sep="\n")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
