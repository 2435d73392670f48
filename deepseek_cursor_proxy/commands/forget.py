"""--clear-reasoning-cache and --reset-access. Both reach a proxy that is running."""

import glob
from contextlib import closing

from ..errors import SetupError
from ..reasoning import original
from ..reasoning.store import ReplyStore
from ..settings.schema import Settings
from ..system.database import Database, StoreUnavailable
from ..system.terminal import say
from ..usage.ledger import Ledger
from ..web import access

LOCK_WAIT = 10  # In seconds. A running proxy holds the lock only for a moment.


def clear_reasoning(settings: Settings) -> None:
    with closing(Database(settings.reasoning_content_path, LOCK_WAIT)) as database:
        replies = ReplyStore(database, max_age=0, max_rows=0)
        try:
            count = replies.count()
            original.clear(database)
            Ledger(database).clear_titles()
            replies.clear()
        except StoreUnavailable as error:
            raise SetupError(
                f"Cannot clear the store {database.path}: {error}. Stop the proxy and try again."
            ) from None
    say(f"Cleared the reasoning of {count} replies from {database.path}.")
    for copy in database.path.parent.glob(f"{glob.escape(database.path.name)}.damaged-*"):
        say(f"{copy} is a damaged copy, and may still hold reasoning. Delete it if you do not need it.")


def reset_access(settings: Settings) -> None:
    try:
        access.reset(settings.reasoning_content_path)
    except OSError as error:
        raise SetupError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    if settings.access_token:
        say("Access is reset, but the access_token setting still decides who may call.")
    elif settings.held_key:
        say("The old token no longer works. Start the proxy again to get a new one.")
    else:
        say("Access is reset. The next API key that DeepSeek answers through the public URL will own it.")
