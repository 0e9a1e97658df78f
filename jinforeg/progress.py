"""Progress bars for long eager calls."""

from tqdm.auto import tqdm

# Calls shorter than this show nothing.
QUIET_SECONDS = 2.0


def progress_bar(total: int | None, description: str) -> tqdm:
    """A bar that appears only on a terminal or in a notebook, once the call has proved slow."""
    return tqdm(total=total, desc=description, delay=QUIET_SECONDS, disable=None, leave=False)
