import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from pretrained import MINILM, folder_of

TUTORIALS = Path(__file__).parents[2] / "tutorials"

pytestmark = pytest.mark.filterwarnings("error:On several workers")  # the self-check is silent


def test_digits_reach_95_percent(tmp_path, capsys):
    main = runpy.run_path(str(TUTORIALS / "digits.py"))["main"]
    assert main(str(tmp_path / "digits.keras")) >= 0.95
    output = capsys.readouterr().out
    assert output.startswith("Training on 1,437 rows with 2 workers: batch 64, 23 steps an epoch")
    assert "Plain Keras opens it, and reads the first image as 0" in output


@pytest.mark.slow
def test_spam_reaches_97_percent_both_ways(sms_spam_csv):
    main = runpy.run_path(str(TUTORIALS / "spam.py"))["main"]
    assert min(main(sms_spam_csv)) >= 0.97


@pytest.mark.slow
def test_fraud_from_raw_columns_to_a_served_decision(tmp_path, capsys):
    before, after = runpy.run_path(str(TUTORIALS / "fraud.py"))["main"](str(tmp_path / "1"))
    assert before[0] < 0.5
    assert after[0] == pytest.approx(0.8, abs=0.1) and after[1] > 0.5
    assert capsys.readouterr().out.endswith("The exported model says: fine fraud\n")


@pytest.mark.soak
def test_clicks_from_a_raw_table_to_a_served_model(tmp_path, capsys):
    main = runpy.run_path(str(TUTORIALS / "clicks.py"))["main"]
    assert main(str(tmp_path / "1")) >= 0.85
    assert capsys.readouterr().out.endswith("The exported model says: click\n")


@pytest.mark.slow
def test_regression_on_a_wide_table():
    assert runpy.run_path(str(TUTORIALS / "wide_table.py"))["main"](20_000) < 0.3


@pytest.mark.slow
def test_a_folder_of_json(tmp_path):
    assert runpy.run_path(str(TUTORIALS / "json_folder.py"))["main"](str(tmp_path)) >= 0.97


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_transfer_learning_on_one_worker_tuned_and_distributed(tmp_path):
    tutorial = runpy.run_path(str(TUTORIALS / "transfer_learning.py"))
    # In place of ImageNet's: random filters, whose normalization has seen some of the images.
    keras.utils.set_random_seed(0)
    base = tutorial["mobilenet"](None)
    for layer in base.layers:
        layer.momentum = 0
    images = tutorial["decode"]({"jpeg": [jpeg for _, jpeg, _ in tutorial["crops"](200)]})["image"]
    base(images[:32], training=True)
    base.save_weights(path := str(tmp_path / "base.weights.h5"))

    est, accuracy = tutorial["main"](path)
    model, held_out = est.get_model(), np.flatnonzero(np.arange(200) % 10 >= 8)
    flower = model.predict(images[held_out], verbose=0)[:, 0]
    assert accuracy == pytest.approx(np.mean((flower > 0.5) == held_out % 2))
    # A guess scores 0.69. On these filters plain Keras scores 0.52 to 0.59, by its seed.
    assert keras.losses.BinaryCrossentropy()(held_out % 2, flower) < 0.6
    after = model.get_layer("base").layers
    changed = [
        new.name
        for old, new in zip(base.layers, after, strict=True)
        if not all(map(np.array_equal, old.get_weights(), new.get_weights()))
    ]
    assert changed == ["Conv_1"]


@pytest.mark.slow
def test_two_towers_write_item_embeddings(tmp_path, capsys):
    assert runpy.run_path(str(TUTORIALS / "two_towers.py"))["main"](str(tmp_path / "items")) >= 0.95
    assert "Wrote 200 embeddings." in capsys.readouterr().out


@pytest.mark.slow
def test_the_daily_job_recommends_to_yesterdays_and_todays_users(tmp_path, capsys):
    assert runpy.run_path(str(TUTORIALS / "daily_recommender.py"))["main"](str(tmp_path)) >= 0.9
    assert "Wrote ten items for 600 users." in capsys.readouterr().out


@pytest.mark.slow
def test_a_pretrained_text_model_on_raw_text():
    main = runpy.run_path(str(TUTORIALS / "pretrained_text.py"))["main"]
    assert main(folder_of(MINILM)) >= 0.9


@pytest.mark.slow
def test_a_listwise_ranker_beats_a_pointwise_one():
    ndcg = runpy.run_path(str(TUTORIALS / "ranking.py"))["main"]()
    assert ndcg["listwise"] > ndcg["pointwise"] + 0.01


@pytest.mark.slow
def test_a_forecaster_beats_last_weeks_sales():
    error, naive_error = runpy.run_path(str(TUTORIALS / "forecasting.py"))["main"]()
    assert error < 0.9 * naive_error
