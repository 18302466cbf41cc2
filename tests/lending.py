"""Packages of this environment, lent to a fresh one, so that a test of installing need not fetch torch again."""

import sys
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement


def lend(requirements, venv):
    """Link these packages, and all that they require, into `venv`.

    The rest of this environment stays out, so an undeclared import still fails.
    """
    folder = venv / "lib/python{}.{}/site-packages/lent".format(*sys.version_info)
    folder.mkdir(parents=True)
    pending, seen = list(map(Requirement, requirements)), set()
    while pending:
        requirement = pending.pop()
        try:
            package = distribution(requirement.name)
        except PackageNotFoundError:
            continue  # pip will fetch it
        for extra in {"", *requirement.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                needs = map(Requirement, package.requires or ())
                pending += [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
        for name in {Path(file).parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(package.locate_file(name))
    folder.with_suffix(".pth").write_text("lent\n")
