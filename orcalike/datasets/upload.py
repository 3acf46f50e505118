"""Copies a dataset's files to storage that other machines can reach."""

import dataclasses

from orcalike.datasets.reference import Reference
from orcalike.errors import ArgumentError, StorageError
from orcalike.io import locations
from orcalike.io.listing import list_files


def uploaded(reference: Reference, folder: str) -> Reference:
    """Each state of the files gets its own directory, so that no version overwrites another."""
    if not reference.files:
        kind = "a table with its own versions" if reference.table else "a SQL query"
        raise ArgumentError(f"`upload_to` is for files, and this dataset is {kind}.")
    root = locations.join(folder, reference.fingerprint())
    paths: list[str] = []
    seen: set[str] = set()
    for number, location in enumerate(reference.paths):
        files = [f for f in list_files(location, reference.suffixes) if f.identity not in seen]
        seen.update(file.identity for file in files)
        target = locations.join(root, str(number))
        present = {(file.name, file.size) for file in list_files(target)}
        for file in files:
            if (file.name, file.size) not in present:
                file.copy_to(locations.join(target, file.name))
        # A directory would leave out a file of another suffix, or one named like a marker.
        is_whole = len(list_files(target, reference.suffixes)) == len(files) > 0
        paths += [target] if is_whole else [locations.join(target, file.name) for file in files]
    copy = Reference.to_files(reference.kind, paths, reference.suffixes, reference.options)
    if copy.sizes != reference.sizes:
        raise StorageError("The files have changed since the dataset was made. Create it again.")
    return dataclasses.replace(copy, steps=reference.steps)
