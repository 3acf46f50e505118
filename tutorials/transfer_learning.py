"""Transfer learning on images in a DataFrame: on one worker, then tuned, then distributed.

Usage: python tutorials/transfer_learning.py [imagenet | WEIGHTS_FILE]

`imagenet`, the default, lets Keras download MobileNetV2's weights on each node. The images are
crops of scikit-learn's two photographs; for your own, see `spark.read.format("binaryFile")`.
"""

import io
import sys

import keras
import numpy as np
from PIL import Image
from ray import tune
from sklearn.datasets import load_sample_images

import orcalike

CLASSES, SIZE = ["temple", "flower"], 96


def crops(count):
    """Each is an id, a JPEG and a class."""
    photographs, generator = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        top, left = generator.integers(260), generator.integers(480)
        crop = Image.fromarray(photographs[number % 2][top : top + 160, left : left + 160])
        crop.save(jpeg := io.BytesIO(), "JPEG")
        yield number, jpeg.getvalue(), CLASSES[number % 2]


def decode(batch):
    """Runs on the workers, so only the small JPEGs are ever stored."""
    images = (Image.open(io.BytesIO(content)).convert("RGB") for content in batch["jpeg"])
    return {"image": np.stack([image.resize((SIZE, SIZE)) for image in images]) / 127.5 - 1}


def mobilenet(weights):
    return keras.applications.MobileNetV2(
        (SIZE, SIZE, 3), alpha=0.35, include_top=False, weights=weights, pooling="avg", name="base"
    )


def model_creator(config):
    base = mobilenet(config["weights"])
    base.trainable = False
    image = keras.Input((SIZE, SIZE, 3), name="image")
    model = keras.Model(image, keras.layers.Dense(1, activation="sigmoid")(base(image)))
    model.compile(keras.optimizers.Adam(config["lr"]), "binary_crossentropy", metrics=["accuracy"])
    return model


def unfreeze_the_top(model, config):
    model.get_layer("base").get_layer("Conv_1").trainable = True
    model.compile(keras.optimizers.Adam(1e-5), "binary_crossentropy", metrics=["accuracy"])


def main(weights="imagenet"):
    df = orcalike.init().spark.createDataFrame(crops(200), "id long, jpeg binary, label string")
    train, test = df.where("id % 10 < 8"), df.where("id % 10 >= 8")
    shared = {"classes": CLASSES, "transform": decode, "seed": 0}

    print("One worker, with a frozen base")
    config = {"weights": weights, "lr": 1e-3}
    est = orcalike.Estimator.from_keras(model_creator, config=config, num_workers=1, **shared)
    est.fit(train, epochs=6, validation_data=test)

    print("A search for the learning rate")
    space = {"lr": tune.grid_search([1e-4, 1e-2])}
    auto = orcalike.AutoEstimator.from_keras(model_creator, space, config=config, **shared)
    print(auto.fit(train, epochs=6, validation_data=test, max_concurrent_trials=1))

    print("The best trial, fine-tuned on two workers")
    est = auto.get_best_estimator(num_workers=2)
    est.recompile(unfreeze_the_top)
    return est, est.fit(train, validation_data=test)["val_accuracy"][-1]


if __name__ == "__main__":
    main(*sys.argv[1:2])
