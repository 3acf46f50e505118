import runpy
from pathlib import Path

TUTORIALS = Path(__file__).parents[2] / "tutorials"


def test_digits_reach_95_percent(tmp_path, capsys):
    main = runpy.run_path(str(TUTORIALS / "digits.py"))["main"]
    assert main(str(tmp_path / "digits.keras")) >= 0.95
    output = capsys.readouterr().out
    assert output.startswith("Training on 1,437 rows with 2 workers: batch 64, 23 steps an epoch")
    assert "Plain Keras opens it, and reads the first image as 0" in output


def test_spam_reaches_97_percent_both_ways(sms_spam_csv):
    main = runpy.run_path(str(TUTORIALS / "spam.py"))["main"]
    assert min(main(sms_spam_csv)) >= 0.97


def test_the_readmes_example(tmp_path, monkeypatch):
    example = (TUTORIALS.parent / "README.md").read_text().split("```")[1].removeprefix("python")
    monkeypatch.chdir(tmp_path)
    exec(example, names := {"__name__": "__main__"})
    assert names["est"].evaluate(names["df"])["loss"] < 0.01
    assert (tmp_path / "model.keras").exists()


def test_clicks_from_a_raw_table_to_a_served_model(tmp_path, capsys):
    main = runpy.run_path(str(TUTORIALS / "clicks.py"))["main"]
    assert main(str(tmp_path / "1")) >= 0.85
    assert capsys.readouterr().out.endswith("The exported model says: click\n")
