import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

from qsdk._errors import plain


@contextlib.contextmanager
def plain_logs() -> Iterator[None]:
    """transformers logs names and values from a checkpoint as they are, and a terminal would obey them."""
    usual = logging.getLogRecordFactory()

    def make_record(name: str, *arguments: Any, **options: Any) -> logging.LogRecord:
        record = usual(name, *arguments, **options)
        if str(name).startswith("transformers"):  # its own colours go too
            with contextlib.suppress(TypeError, ValueError):  # logging reports a bad format itself
                record.msg, record.args = plain(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage())), None
        return record

    logging.setLogRecordFactory(make_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(usual)
