"""`save`: write a problem folder."""

from pathlib import Path

import numpy as np

from cvxbirl.files import cells
from cvxbirl.files.atomic import PathLike, Writer, write_files
from cvxbirl.files.folder import FORMAT, own_files
from cvxbirl.files.settings import toml_text
from cvxbirl.files.writing import Sheets
from cvxbirl.model.problem import Problem


def save(problem: Problem, folder: PathLike) -> None:
    """Write a problem folder, in place of any problem that it held. Other files stay."""
    folder, mdp = Path(folder), problem.mdp
    sheets = Sheets(mdp.states, mdp.actions)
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
    files: dict[Path, Writer | str] = {
        folder / f"{name}.csv": writer for name, writer in tables.items()
    }
    files[folder / "problem.toml"] = _settings_text(problem)
    earlier = [path for paths in own_files(folder).values() for path in paths]
    write_files(files)
    for path in earlier:
        if not any(map(path.samefile, files)):
            path.unlink()


def _settings_text(problem: Problem) -> str:
    mdp = problem.mdp
    lists = {"terminal": [mdp.states[state] for state in mdp.terminal]}
    in_table = ~mdp.ends | np.isin(np.arange(mdp.n_states), mdp.given.indices)
    for name, labels, used in (
        ("states", mdp.states, in_table),
        ("actions", mdp.actions, mdp.available.any(axis=0)),
    ):
        if (
            not used.all() or cells.lookalikes(labels) or cells.in_order(labels) != list(labels)
        ):  # else the table implies them
            lists[name] = list(labels)
    lines = [f"format = {FORMAT}", f"discount = {mdp.discount!r}"]
    lines += [
        f"{name} = [{', '.join(map(toml_text, labels))}]"
        for name, labels in lists.items()
        if labels
    ]
    return "\n".join(lines) + "\n"
