"""The one way in which this package writes files."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_files(contents: Mapping[Any, bytes]) -> None:
    """Write each path's bytes, so that a failure, such as a full disk, leaves the old files whole.

    Each file is drafted beside its target, and no target is replaced until every draft is complete.
    A target keeps its mode, a symbolic link is followed, and a pipe or a device is written to.
    """
    with contextlib.ExitStack() as folders:
        drafts = {}
        for path, content in contents.items():
            if os.path.exists(path) and not os.path.isfile(path):
                Path(path).write_bytes(content)
                continue
            target = Path(path).resolve()
            if not target.parent.is_dir():
                raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
            folder = folders.enter_context(tempfile.TemporaryDirectory(dir=target.parent))
            drafts[target] = Path(folder, target.name)
            _write_draft(drafts[target], content)
            if target.exists():
                _inherit_permissions(drafts[target], target)
        for target, draft in drafts.items():
            draft.replace(target)


def _write_draft(draft: Path, content: bytes) -> None:
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Some file systems report a full disk only here.


def _inherit_permissions(draft: Path, target: Path) -> None:
    if not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {target}: it is read-only")
    status = target.stat()
    with contextlib.suppress(PermissionError):  # Only root may give a file to another owner.
        os.chown(draft, status.st_uid, status.st_gid)
    shutil.copymode(target, draft)
