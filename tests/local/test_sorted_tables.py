"""A model learns as much from a sorted table as from a shuffled one."""

import keras
import numpy as np
import pytest
from support import estimator

ITEMS, ROWS_AN_ITEM, BATCH_SIZE = 512, 32, 32


def two_towers(config):
    """Each row's negatives are the other items of its batch."""

    class TwoTowers(keras.Model):
        def __init__(self):
            super().__init__()
            self.queries = keras.layers.Dense(16)
            self.items = keras.layers.Embedding(ITEMS, 16)

        def call(self, inputs):
            return keras.ops.stack([self.queries(inputs["query"]), self.items(inputs["item"])], 1)

    def in_batch_loss(_, towers):
        scores = keras.ops.matmul(towers[:, 0], keras.ops.transpose(towers[:, 1]))
        return keras.ops.logsumexp(scores, 1) - keras.ops.diagonal(scores)

    model = TwoTowers()
    model.compile(keras.optimizers.Adam(0.01), in_batch_loss)
    return model


def queries_for(items, generator):
    """Runs of 16 items are alike, so only neighbours in a sorted table are hard negatives."""
    centres = np.random.default_rng(0).normal(size=(2, ITEMS, 16))
    exact = centres[0, items // 16] + 0.5 * centres[1, items]
    return (exact + 0.3 * generator.normal(size=exact.shape)).astype("f4")


@pytest.mark.slow
def test_two_towers_with_in_batch_negatives():
    generator = np.random.default_rng(1)
    items = np.arange(ITEMS).repeat(ROWS_AN_ITEM)
    queries, unseen = (queries_for(items, generator) for _ in range(2))

    def recall_after_training_on(rows):
        est = estimator(two_towers, 0)
        features = {"query": queries[rows], "item": items[rows]}
        est.fit((features, np.zeros(len(rows), "f4")), 12, BATCH_SIZE, verbose=0)
        model = est.get_model()
        scores = np.asarray(model.queries(unseen)) @ np.asarray(model.items.embeddings).T
        return np.mean(scores.argmax(axis=1) == items)

    in_order = recall_after_training_on(np.arange(len(items)))
    shuffled = recall_after_training_on(generator.permutation(len(items)))
    print(f"Recall at 1: {in_order:.3f} from a sorted table, {shuffled:.3f} from a shuffled one")
    assert shuffled > 0.7
    assert in_order > shuffled - 0.02
