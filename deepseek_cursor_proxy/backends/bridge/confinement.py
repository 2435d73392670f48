"""Keeps the agent off this machine. Left alone, the bridge runs commands for whoever can send a prompt.

1. The agent is offered no tools. Only Cursor's service enforces that.
2. A hook, enforced by the bridge itself, refuses every tool.
3. `bridge` will not use a version that ignores the list of tools.
4. Its home and workspace are empty private folders, and its environment holds none of the user's secrets.
5. `run` ends any run in which a tool call shows up.
"""

import json
import os
from pathlib import Path

from ...system.jsontext import JsonObject

_REFUSING_HOOK = {"version": 1, "hooks": {"preToolUse": [{"command": "exit 2", "failClosed": True}]}}
_KEPT_VARIABLES = frozenset(
    (
        *("PATH", "LANG", "SYSTEMROOT", "COMSPEC", "PATHEXT", "CURSOR_BACKEND_URL"),
        *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "NODE_USE_ENV_PROXY"),
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    )
)


def make_workspace(root: Path) -> Path:
    """Make the bridge's folders and the hook in a new private folder, and return the workspace."""
    workspace = root / "workspace"
    for folder in (root / "home", root / "tmp", workspace / ".cursor"):
        folder.mkdir(parents=True)
    (workspace / ".cursor" / "hooks.json").write_text(json.dumps(_REFUSING_HOOK), encoding="utf-8")
    return workspace


def environment(root: Path) -> dict[str, str]:
    """The bridge's variables. A shell that an agent started would inherit them."""
    return {
        **({"NODE_USE_ENV_PROXY": "1"} if has_network_proxy() else {}),  # Without it, Node ignores HTTPS_PROXY.
        **{name: value for name, value in os.environ.items() if name.upper() in _KEPT_VARIABLES},
        **dict.fromkeys(("HOME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"), str(root / "home")),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(root / "tmp")),
        "CURSOR_SDK_CLIENT_LANGUAGE": "python",  # Cursor's service decides by this whether a caller may use the SDK.
    }


def has_network_proxy() -> bool:
    return any(value for name, value in os.environ.items() if name.upper() == "HTTPS_PROXY")


def agent_options(workspace: Path, api_key: str, model: JsonObject) -> JsonObject:
    return {
        "apiKey": api_key,
        "model": model,
        "tools": {"names": []},  # Leaving `tools` out would mean all of them.
        "local": {"cwd": [str(workspace)], "settingSources": ["SETTING_SOURCE_PROJECT"]},  # Loads the hook.
    }
