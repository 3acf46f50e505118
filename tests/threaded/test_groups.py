"""`group_col`: the rows of a query are one list, as in plain Keras with keras-rs."""

import keras
import keras_rs
import numpy as np
import pandas as pd
import pytest
import sequences
from keras import layers
from sequences import dense, fit_plainly, in_batches, lists_of, padded, ranker, searches, stack
from support import assert_same_logs, assert_same_weights, estimator, plain_twin

import orcalike
from orcalike import Padding
from orcalike.data.sources import in_memory
from threaded.faults import fault

pytestmark = pytest.mark.filterwarnings("error::orcalike.OrcalikeWarning")

ROWS = searches()
COLUMNS = {"feature_cols": ["a", "b"], "label_cols": "grade", "group_col": "query", "verbose": 0}


def ndcg():
    return [keras_rs.metrics.NDCG(name="ndcg")]


class MaskedPairwise(keras_rs.losses.PairwiseLogisticLoss):
    """The mean over a batch's real items, as Keras takes it where an output has a mask."""

    def call(self, y, p):
        real = keras.ops.sum(keras.ops.cast(y >= 0, "float32"))
        return keras.ops.sum(super().call(y, p)) / real


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("loss", "plain_loss"),
    [
        (keras_rs.losses.ListMLELoss, keras_rs.losses.ListMLELoss),
        (keras_rs.losses.PairwiseLogisticLoss, MaskedPairwise),
    ],
)
def test_ranking_losses_and_ndcg_are_those_of_plain_keras(monkeypatch, workers, loss, plain_loss):
    monkeypatch.setattr(in_memory, "_BLOCK_BYTES", 200)
    est = estimator(ranker(loss, ndcg), workers)
    plain = plain_twin(est, ranker(plain_loss, ndcg))
    batches = in_batches(4, lists_of(ROWS, ["a", "b"]), lists_of(ROWS, "grade"))
    expected = fit_plainly(plain, [(padded(x), padded(y, -1)) for x, y in batches])
    assert_same_logs(est.fit(ROWS, 1, 4, shuffle=False, **COLUMNS), expected)
    assert_same_weights(est, plain)


@pytest.mark.parametrize("loss", [keras_rs.losses.ListMLELoss, keras_rs.losses.PairwiseHingeLoss])
def test_a_querys_weight_counts_for_its_list(loss):
    def loss_of(table, **options):
        return estimator(ranker(loss), 3).evaluate(table, 99, **options, **COLUMNS)["loss"]

    weighted = loss_of(ROWS.assign(weight=3.0), sample_weight_col="weight")
    assert weighted == pytest.approx(3 * loss_of(ROWS))


def test_ndcg_breaks_ties_alike_on_any_workers():
    zeros = lambda: layers.Dense(1, kernel_initializer="zeros")  # noqa: E731
    creator = stack(zeros, sequences.flat_scores, shape=(None, 2), dtype="float32", metrics=ndcg)
    one, three = (estimator(creator, count).evaluate(ROWS, 4, **COLUMNS) for count in (1, 3))
    assert_same_logs(three, one)


def scores_by_hand(est, table):
    model = est.get_model()
    scores = pd.Series(np.nan, table.index)
    for _, rows in table.groupby("query"):
        scores[rows.index] = np.ravel(model(rows[["a", "b"]].to_numpy()[None]))
    return scores


def test_a_pointwise_loss_is_the_mean_over_the_rows_and_takes_their_weights():
    est = estimator(ranker())
    table = ROWS.assign(weight=ROWS.row % 3)
    errors = np.square(scores_by_hand(est, table) - table.grade)
    assert est.evaluate(table, 99, **COLUMNS)["loss"] == pytest.approx(errors.mean())
    weighted = est.evaluate(table, 99, sample_weight_col="weight", **COLUMNS)
    assert weighted["loss"] == pytest.approx((errors * table.weight).mean())


def test_each_score_stands_beside_its_own_row_also_after_loading(tmp_path):
    est = estimator(ranker())
    est.fit(ROWS, **COLUMNS)
    est.save(tmp_path / "model.keras")
    objects = {"MinusMean": sequences.MinusMean}
    loaded = orcalike.Estimator.load(tmp_path / "model.keras", custom_objects=objects)
    for one in (est, loaded):
        scored = one.predict(ROWS)
        pd.testing.assert_frame_equal(scored.drop(columns="prediction"), ROWS)
        np.testing.assert_allclose(scored.prediction, scores_by_hand(est, ROWS), atol=1e-6)
    assert len(est.predict(ROWS[:0]).prediction) == 0
    with pytest.raises(orcalike.ModelError, match="all rows of one 'query' together"):
        est.as_udf()


def test_a_split_divides_no_group_and_a_failure_changes_nothing(tmp_path):
    def rows_seen(y, p):
        return y

    # Each row's label is the size of its group, so a divided group would change the mean.
    table = searches(40).assign(grade=lambda rows: rows.groupby("query").a.transform("size"))
    creator = ranker(metrics=lambda: [keras.metrics.MeanMetricWrapper(rows_seen, name="size")])
    options = {"epochs": 2, "batch_size": 4, "validation_split": 0.25, "bucket_by_length": True}
    one, three = estimator(creator, 1), estimator(creator, 3)
    expected = one.fit(table, **options, **COLUMNS)
    strike = fault("on_train_batch_begin", 11, tmp_path / "mark")
    assert_same_logs(three.fit(table, callbacks=[strike], **options, **COLUMNS), expected)
    assert_same_weights(three, one)

    held_out = table.assign(held_out=table["query"] < 10)
    history = one.fit(held_out, validation_col="held_out", **COLUMNS)
    assert history["val_size"] == pytest.approx([table.grade[held_out.held_out].mean()])
    with pytest.raises(
        orcalike.DataError, match=r"'held_out' has different values within the group"
    ):
        one.fit(table.assign(held_out=table.row < 9), validation_col="held_out", **COLUMNS)


def with_context(config):
    items, user = keras.Input((None, 2), name="items"), keras.Input((1,), name="user")
    model = keras.Model([items, user], layers.Dense(1)(items)[..., 0] * user)
    model.compile("sgd", "mse")
    return model


def test_an_input_without_the_list_axis_gets_one_value_for_the_group():
    est = estimator(with_context)
    table = ROWS.assign(user=ROWS["query"] / 2)
    columns = COLUMNS | {"feature_cols": {"items": ["a", "b"], "user": "user"}}
    est.fit(table, **columns)
    kernel, bias = est.get_model().get_weights()
    expected = (table[["a", "b"]].to_numpy() @ kernel + bias)[:, 0] * table.user
    np.testing.assert_allclose(est.predict(table).prediction, expected, atol=1e-5)
    with pytest.raises(orcalike.DataError, match="'user' has different values within the group"):
        est.predict(table.assign(user=table.row))


def test_lists_of_one_size_and_groups_that_are_too_large():
    creator = stack(dense(), sequences.flat_scores, shape=(4, 2), dtype="float32")
    with pytest.raises(
        orcalike.DataError, match=r"The group \d+ has [56] rows, but a list may have 4"
    ):
        estimator(creator).fit(ROWS, **COLUMNS)
    est = estimator(creator, padding={"query": Padding(keep="last")})
    kept = ROWS.groupby("query").tail(4)
    kernel, bias = est.get_model().get_weights()
    scores = pd.Series((kept[["a", "b"]].to_numpy() @ kernel + bias)[:, 0], kept.index)
    loss = est.evaluate(ROWS, 99, **COLUMNS)["loss"]
    assert loss == pytest.approx(np.square(scores - kept.grade).mean())
    scored = est.predict(ROWS, feature_cols=["a", "b"], group_col="query")
    np.testing.assert_allclose(scored.prediction, scores.reindex(ROWS.index), atol=1e-6)


def test_a_model_without_an_input_and_a_transform_of_single_rows():
    def creator(config):
        model = keras.Sequential([layers.Normalization(), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    est = estimator(creator, transform=lambda batch: {"b": batch["b"] * 10})
    est.fit(ROWS, **COLUMNS)
    np.testing.assert_allclose(
        est.get_model().get_weights()[0], [ROWS.a.mean(), 10 * ROWS.b.mean()], 1e-5
    )
    expected = scores_by_hand(est, ROWS.assign(b=ROWS.b * 10))
    np.testing.assert_allclose(est.predict(ROWS).prediction, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ROWS, {"group_col": "qery"}, "'qery' in `group_col` does not exist. Did you mean 'query'"),
        (ROWS.assign(query=ROWS["query"].where(ROWS.row > 0)), {}, "'query' has a null"),
        (ROWS.assign(query=[[1]] * len(ROWS)), {}, "must hold one number, text or time"),
        ((np.ones((4, 2, 2)), np.ones((4, 2))), {}, "needs a table with named columns"),
    ],
)
def test_mistakes(data, options, message):
    with pytest.raises(orcalike.OrcalikeError, match=message):
        estimator(ranker()).fit(data, **COLUMNS | options)


def test_a_split_takes_the_same_groups_in_any_order_of_the_rows():
    def held_out(table):
        history = estimator(ranker(), 1).fit(table, 1, 99, validation_split=0.3, **COLUMNS)
        return history["val_loss"]

    table = searches(40)
    assert held_out(table[::-1]) == pytest.approx(held_out(table))


def test_a_ragged_input_with_classes_and_a_class_weight():
    class Scores(keras.layers.Layer):
        def call(self, items):
            return items.to_tensor()

        def compute_output_spec(self, items):
            return keras.KerasTensor(items.shape)

    def creator(config, ragged=False):
        items = keras.Input((None, 2), ragged=ragged)
        model = keras.Model(items, layers.Dense(3, "softmax")(Scores()(items) if ragged else items))
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    table = ROWS.assign(grade=np.array(["bad", "fair", "good"])[ROWS.grade])
    options = {"classes": ["bad", "fair", "good"]}
    dense_lists, ragged = (
        estimator(lambda c, r=r: creator(c, r), **options) for r in (False, True)
    )
    for est in (dense_lists, ragged):
        est.fit(table, 1, 4, class_weight={"good": 3}, **COLUMNS)
    assert_same_weights(ragged, dense_lists)
    ours, theirs = ragged.predict(table), dense_lists.predict(table)
    best = np.stack(theirs.prediction).argmax(axis=1)
    assert list(ours.predicted_label) == [options["classes"][number] for number in best]
