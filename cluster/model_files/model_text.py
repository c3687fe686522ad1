"""All of a served model but its weights: config, tokenizer, template and generation defaults.

A group reads these once, and gives them to any gateway that has others. Both work from a private
copy, so nothing that happens to the model's folder afterwards reaches a reply.
"""

import json
import os
import shutil
import tempfile
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from kvmesh.cluster.config.model import ModelSettings
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter import Adapter

# The hash of each file by its name, and of the settings.
TextHashes = tuple[tuple[str, str], ...]

GIVEN_DEFAULTS = "given/generation_config.json"  # from the folder that --generation-config names
SETTINGS_PART = "the settings"
_NAMES = {"model", "served_model_name"}  # a model under another name is still the same version
_SETTINGS = _NAMES | {
    "hf_overrides",
    "chat_template",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "reasoning_parser",
    "generation_config",
    "override_generation_config",
}


def served_settings(config: ModelSettings) -> str:
    """The settings that belong to the model, not to a gateway, as JSON."""
    return config.model_dump_json(include=_SETTINGS)


class ModelText(Struct, frozen=True):
    files: dict[str, bytes]
    settings: str  # from `served_settings`
    adapters: dict[str, Adapter] = {}  # that the settings list. They are no part of the version

    def hashes(self) -> TextHashes:
        settings = {k: v for k, v in json.loads(self.settings).items() if k not in _NAMES}
        parts = self.files | {SETTINGS_PART: json.dumps(settings, sort_keys=True).encode()}
        return tuple((name, sha256(parts[name]).hexdigest()[:16]) for name in sorted(parts))

    def applied_to(self, config: ServeConfig) -> ServeConfig:
        theirs = ServeConfig.model_validate_json(self.settings)
        return config.model_copy(update=theirs.model_dump(include=_SETTINGS))

    def unpack(self, scratch: Path) -> Path:
        """A folder with the files. Processes that share `scratch` share one copy."""
        folder = scratch / sha256(repr(self.hashes()).encode()).hexdigest()[:32]
        try:
            if not folder.is_dir():
                scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._write(folder)
        except OSError as error:
            if not folder.is_dir():  # else another process was first
                raise StartupError(f"cannot copy the tokenizer to {scratch}: {error}") from error
        return folder

    def _write(self, folder: Path) -> None:
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            for name, content in self.files.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_bytes(content)
            os.rename(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
