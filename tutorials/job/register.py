"""Writes scikit-learn's iris and diabetes tables as CSV, and registers them as datasets.

Usage: python tutorials/job/register.py [FOLDER]
"""

import sys
from pathlib import Path

from sklearn.datasets import load_diabetes, load_iris

from orcalike.datasets import Catalog, TabularDataset


def main(folder="outputs/tables"):
    iris = load_iris(as_frame=True)
    tables = {
        "iris": iris.data.assign(label=iris.target_names[iris.target]),
        "diabetes": load_diabetes(as_frame=True).frame.rename(columns={"target": "label"}),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.to_csv(path := Path(folder, f"{name}.csv"), index=False)
        dataset = TabularDataset.from_delimited_files(path)
        entry = Catalog().register(name, dataset, description="From scikit-learn")
        print(f"Registered {entry.name}, version {entry.version}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
