"""Let a kernel under `@triton.autotune` be checked or compiled where nothing can be timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from triton.runtime import Autotuner

from tokensieve.testing._patching import Patches


def try_every_config(patches: Patches) -> None:
    """Launch each config once in place of timing it. The tuner then keeps the first that fits.

    That choice is not based on any time, so it goes into neither the tuner's memory nor its files.
    """

    def launch_once(launch: Callable[[], None], **_: object) -> list[float]:
        launch()
        return [0.0]

    @patches.around(Autotuner, "run")
    def run(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(vars(tuner), cache={}, cache_results=False, do_bench=launch_once):
            return original(tuner, *args, **kwargs)


@contextmanager
def first_config_only() -> Iterator[None]:
    """Within this, a call launches only its first config, so that its launches can be counted."""
    with Patches() as patches:

        @patches.around(Autotuner, "run")
        def run(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(tuner, "configs", tuner.configs[:1]):
                return original(tuner, *args, **kwargs)

        yield
