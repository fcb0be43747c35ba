"""Giving ONNX Runtime a model that exists only in memory, with its weights still on disk."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from ortweld.customops.library import onnxruntime_release
from ortweld.rewriter.files import weights
from ortweld.rewriter.files.saving import save, serialize_within_limit

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_OLDEST_WITH_FOLDER_KEY = (1, 21)


@dataclass(frozen=True)
class Handover:
    """A serialized model and the folder that its locations start at, or one that must be a file."""

    content: bytes | onnx.ModelProto
    folder: str | None

    @staticmethod
    def of(model: onnx.ModelProto) -> Handover:
        """Leaves the model as it was, and unless it must be a file keeps no hold on it."""
        extents = [(t, weights.Extent.of(t)) for t in weights.external_tensors(model)]
        folder = os.path.commonpath([e.file.parent for _, e in extents]) if extents else None
        if extents and onnxruntime_release() < _OLDEST_WITH_FOLDER_KEY:
            return Handover(model, None)
        for tensor, extent in extents:
            replace(extent, file=extent.file.relative_to(folder or "")).assign_to(tensor)
        data = serialize_within_limit(model)
        for tensor, extent in extents:
            extent.assign_to(tensor)
        return Handover(model, None) if data is None else Handover(data, folder)

    @contextmanager
    def opened(self, options: SessionOptions, borrowed: bool = False) -> Iterator[bytes | str]:
        """What to pass to a session that is made within the block, with these options."""
        if not isinstance(self.content, bytes):
            with tempfile.TemporaryDirectory(prefix="ortweld-") as folder:
                yield str(save(copy.deepcopy(self.content), Path(folder, "model.onnx"))[0])
            return
        earlier = weights_folder_of(options)
        moves = self.folder not in (None, earlier)
        if moves:
            options.add_session_config_entry(_FOLDER_KEY, self.folder)
        try:
            yield self.content
        finally:
            # Otherwise the caller's next model would look for its weights in this one's folder.
            if moves and borrowed:
                options.add_session_config_entry(_FOLDER_KEY, earlier or "")


def weights_folder_of(options: SessionOptions) -> str | None:
    with suppress(RuntimeError):
        return str(options.get_session_config_entry(_FOLDER_KEY)) or None
    return None
