"""Replace attributes of Triton's objects for the length of a block."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock


class Patches(ExitStack):
    """Attribute replacements that are undone when the block ends."""

    def replace(self, owner: object, name: str, value: object) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def around(self, owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
        """Decorate `hook(original, *args, **kwargs)` to have it stand in for `owner.name`."""
        original = getattr(owner, name)

        def install(hook: Callable[..., Any]) -> None:
            self.replace(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs))

        return install
