"""Hydra's source of YAML files, extended to find the `# @package` line wherever YAML allows it."""

import re
from itertools import takewhile
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigResult

_PREAMBLE_LINE = re.compile(r"\s*(#.*)?|%.*|---\s*(#.*)?")
_PACKAGE_COMMENT = re.compile(r"(?:---)?\s*#\s*@package\s+(\S+)\s*")


# Hydra keeps a registered source only if it has the name of the class that it replaces.
class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own class ignores a header after `---`, another comment or a byte order mark."""

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        file = Path(self.path, self._normalize_file_name(config_path))
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        for line in takewhile(_PREAMBLE_LINE.fullmatch, lines):
            if match := _PACKAGE_COMMENT.fullmatch(line):
                result.header["package"] = match[1]
        return result
