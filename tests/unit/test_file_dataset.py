import pytest

from orcalike import DataError, StorageError, UserCodeError
from orcalike.datasets import FileDataset


@pytest.fixture
def folder(tmp_path):
    for name in ["cats/1.jpg", "cats/10.jpg", "cats/2.jpg", "dogs/1.jpg", "dogs/.DS_Store", "a[1]"]:
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "in"


def test_files_folders_and_globs(folder):
    def names(*paths):
        dataset = FileDataset.from_files([folder / path for path in paths])
        return [path.removeprefix(f"{folder}/") for path in dataset.paths]

    assert names("cats", "cats/1.jpg") == ["cats/1.jpg", "cats/2.jpg", "cats/10.jpg"]
    assert names("*/1.jpg") == names("**/1.jpg") == ["cats/1.jpg", "dogs/1.jpg"]
    assert names("d*", "a[1]") == ["dogs/1.jpg", "a[1]"]


def test_download_keeps_files_apart_and_overwrites_nothing(folder, tmp_path):
    dataset = FileDataset.from_files([folder / "cats", folder / "dogs"])
    paths = dataset.download(tmp_path / "out")
    assert [str(path.relative_to(tmp_path / "out")) for path in paths] == [
        path.read_text() for path in paths
    ]
    assert len(paths) == len(dataset) == 4
    with pytest.raises(StorageError, match="`overwrite=True`"):
        dataset.download(tmp_path / "out")


def test_a_decoder_that_fails_names_the_file(folder):
    with pytest.raises(UserCodeError, match=r"`decode`, on .*cats/1\.jpg, raised ValueError"):
        FileDataset.from_files(folder / "cats", lambda path, content: int(content)).as_source()
    with pytest.raises(DataError, match="returned a int that is not a row"):
        FileDataset.from_files(folder / "cats", lambda path, content: 3).as_source()
