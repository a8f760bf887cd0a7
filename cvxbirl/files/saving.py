"""`save`: write a problem folder, from which `load` reads the same problem."""

from pathlib import Path

import numpy as np

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files import cells
from cvxbirl.files.atomic import PathLike, Writer
from cvxbirl.files.estimation import SOURCES, sources_writer
from cvxbirl.files.folder import PROBLEM
from cvxbirl.files.preferences import named_trajectories
from cvxbirl.files.settings import note_line, toml_text
from cvxbirl.files.sources import WORKBOOK
from cvxbirl.files.writing import TableWriters
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem


@needs_memory("saving the problem", "features, states or trajectories")
def save(problem: Problem, folder: PathLike) -> None:
    """Write a problem folder, in place of any problem that it held. Other files stay.

    If the save fails or is killed, the folder loads as the earlier problem or the new one. If
    another save to the folder is under way, this one waits for it.

    Raises:
        InputError: the folder holds no problem, but has files with the names of a problem's; or
            a file cannot be written.
    """
    folder = Path(folder)
    if folder.suffix.lower() == WORKBOOK and not folder.is_dir():
        raise InputError(f"{folder} names a workbook, but save writes a folder. Name a folder.")
    contents: dict[str, Writer | str] = {PROBLEM.head: _settings_text(problem)}
    contents |= {f"{name}.csv": writer for name, writer in _tables(problem).items()}
    if problem.estimation is not None and problem.estimation.placements:
        contents[SOURCES.head] = sources_writer(problem)
    PROBLEM.write_folder(folder, contents)


def _tables(problem: Problem) -> dict[str, Writer]:
    """A writer for each table that the problem needs, by the table's name."""
    mdp = problem.mdp
    sheets = TableWriters(mdp.states, mdp.actions)
    tables = {"transitions": sheets.transitions(mdp)}
    if not problem.features.implicit:
        tables["features"] = sheets.features(problem.features)
    if problem.demos is not None:
        tables["demonstrations"] = sheets.demonstrations(problem.demos)
    if mdp.initial is not None:
        tables["initial"] = sheets.initial(mdp.initial)
    if problem.reward is not None:
        tables["reward"] = sheets.reward(problem.reward, mdp.available)
    if problem.policy is not None:
        tables["policy"] = sheets.policy(problem.policy)
    if problem.preferences is not None:
        sides, others = named_trajectories(problem.preferences, problem.demos)
        tables["preferences"] = sheets.preferences(sides, problem.preferences.counts)
        if others is not None:
            tables["compared"] = sheets.demonstrations(others)
    return tables


def _settings_text(problem: Problem) -> str:
    """The text of problem.toml."""
    lines = [f"format = {PROBLEM.version}", f"discount = {problem.mdp.discount!r}"]
    if problem.mdp.endless is not None:
        lines.append(f"endless = {toml_text(problem.mdp.endless)}")
    if problem.estimation is not None:
        fields = (f"{key} = {toml_text(text)}" for key, text in problem.estimation.record().items())
        lines.append(f"estimation = {{ {', '.join(fields)} }}")
    if problem.demos is not None and problem.demos.step_length != 1:
        lines.append(f"step_length = {problem.demos.step_length!r}")
    if _has_doubtful_names(problem):
        lines.append("exact_names = true")
    lines += [
        f"{name} = [{', '.join(map(toml_text, labels))}]"
        for name, labels in _label_lists(problem.mdp).items()
        if labels
    ]
    return "\n".join([*lines, *map(note_line, problem.notes)]) + "\n"


def _has_doubtful_names(problem: Problem) -> bool:
    """Whether reading would take a trajectory's name or cluster for a slip, a blank or a float."""
    logs = [problem.demos]
    if problem.preferences is not None:
        logs += [problem.preferences.better, problem.preferences.worse]
    present = [log for log in logs if log is not None]
    names = {name for log in present for name in log.names}
    clusters = {label for log in present if log.clusters is not None for label in log.clusters}
    odd = any(name.strip() in cells.MISSING or name.endswith(".0") for name in names | clusters)
    return odd or any(cells.lookalikes(sorted(labels)) for labels in (names, clusters))


def _label_lists(mdp: MDP) -> dict[str, list[str]]:
    """The terminal states, and the states or actions where the transitions do not imply them."""
    lists = {"terminal": [mdp.states[state] for state in mdp.terminal]}
    entered = np.isin(np.arange(mdp.n_states), mdp.given.indices)
    for name, labels, in_table in (
        ("states", list(mdp.states), ~mdp.ends | entered),
        ("actions", list(mdp.actions), mdp.available.any(axis=0)),
    ):
        implied = in_table.all() and cells.in_order(labels) == labels
        if not implied or cells.lookalikes(labels):
            lists[name] = labels
    return lists
