"""Opens a checkpoint for a study, or refuses to."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from .archive import CHECKPOINT_FORMAT, Header, header_of
from .backends import Backend
from .experiment import Experiment
from .folder import CellFolder, cell_folders, folder_name
from .program_record import Programs, is_comparable
from .replay import cell_differences, replay, setting_differences
from .results import CellResult
from .workers import BlockLayout

_IF_HARMLESS = " If the change alters no result, pass allow_changed_program=True."


def _require_none(differences: Iterator[str], checkpoint: Path, remedy: str = "") -> None:
    if difference := next(differences, None):
        raise ValueError(
            f"The checkpoint {checkpoint} is from another study: {difference}. It has been left as it was, and "
            f"ap.load_study opens its results. Choose another folder, or delete this one to start again.{remedy}"
        )


def _stored_layout(stored: Header, current: Header) -> BlockLayout:
    """The first run's layout gives its last bits, but suits only the same kind of device and the same length."""
    same = stored["replay"]["platform"] == current["replay"]["platform"] and stored["reps"] == current["reps"]
    return BlockLayout(**(stored if same else current)["layout"])


def open_checkpoint(
    checkpoint: Path,
    experiment: Experiment,
    backend: Backend,
    results: Sequence[CellResult],
    layouts: Sequence[BlockLayout],
    reps: int,
    allow_changed_program: bool,
) -> tuple[list[CellFolder], list[BlockLayout]]:
    """Each cell's folder and layout. Nothing is written until all that is stored has been checked."""
    if checkpoint.exists() and not checkpoint.is_dir():
        raise ValueError(
            f"`checkpoint` must be a folder, but {checkpoint} is a file. ap.load_study opens a saved study."
        )
    headers = [header_of(result, int(experiment.seed), i, experiment.keeps_rows) for i, result in enumerate(results)]
    existing = cell_folders(checkpoint)
    for folder in existing.values():
        if folder.header is not None:
            _require_none(setting_differences(folder.header, headers[0]), checkpoint)
    replays = backend.map(lambda i: backend.call(replay, i, layouts[i].block), range(len(headers)))
    programs = Programs(experiment)
    for i, (header, layout, found) in enumerate(zip(headers, layouts, replays, strict=True)):
        header |= {"format": CHECKPOINT_FORMAT, "reps": reps, "layout": layout._asdict(), "replay": found}
        header["program"] = programs.record(i)

    def check(stored: Header | None, header: Header) -> None:
        if stored is not None:
            differences = itertools.chain(setting_differences(stored, header), cell_differences(stored, header))
            _require_none(differences, checkpoint)
            if not allow_changed_program:
                _require_none(programs.differences(stored, header["program"]), checkpoint, _IF_HARMLESS)

    names = [folder_name(cell.labels) for cell in experiment.cells]
    folders = [existing.get(name) or CellFolder(checkpoint / name) for name in names]
    for folder, header in zip(folders, headers, strict=True):
        check(folder.header, header)
    if not allow_changed_program and not any(is_comparable(folder.header) for folder in folders):
        others = [folder.header for folder in existing.values() if folder.header is not None]
        _require_none(programs.differences_elsewhere(others), checkpoint, _IF_HARMLESS)
    # All jobs claim cells in one order, so that of two different studies the slower stops before it has written.
    for i in sorted(range(len(names)), key=names.__getitem__):
        unclaimed, folders[i] = folders[i].header is None, folders[i].claim(headers[i])
        if unclaimed:
            check(folders[i].header, headers[i])
    return folders, [_stored_layout(f.header or h, h) for f, h in zip(folders, headers, strict=True)]
