"""Shows PyInstaller where an editable install is. It searches only for folders that are named after their package."""

from pathlib import Path
from typing import Any

from PyInstaller.config import CONF

_PACKAGE = Path(__file__).parents[2]


def pre_find_module_path(api: Any) -> None:
    if (_PACKAGE / "pyproject.toml").is_file():  # a checkout
        link = Path(CONF["workpath"], "editable", "foredraft")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(_PACKAGE, target_is_directory=True)
        api.search_dirs = [str(link.parent)]
