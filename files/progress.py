"""Progress bars that suit a terminal and a batch job's log alike."""

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30


class _LogLines:
    """Gives each redraw of the bar its own line: a log cannot be redrawn."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress_bar(**options: Any) -> tqdm:
    in_log: dict[str, Any] = {"file": _LogLines(), "mininterval": _SECONDS_BETWEEN_LOG_LINES, "ascii": True}
    return tqdm(miniters=1, **options, **({"dynamic_ncols": True} if sys.stderr.isatty() else in_log))
