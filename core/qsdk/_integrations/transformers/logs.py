import contextlib
import logging
import re
from collections.abc import Iterator

from qsdk._errors import plain, require


@contextlib.contextmanager
def plain_logs() -> Iterator[None]:
    """transformers logs names and values from a checkpoint as they are, and a terminal would obey them."""

    def clean(record: logging.LogRecord) -> bool:
        if record.name.startswith("transformers"):  # its own colours go too
            with contextlib.suppress(TypeError, ValueError):  # logging reports a bad format itself
                record.msg, record.args = plain(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage())), None
        return True

    logger = require("transformers", "loading a model").logging.get_logger()
    with contextlib.ExitStack() as stack:
        for handler in (*logger.handlers, *logging.root.handlers):
            handler.addFilter(clean)
            stack.callback(handler.removeFilter, clean)
        yield
