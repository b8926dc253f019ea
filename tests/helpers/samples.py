"""Files that the original libraries wrote, with the weights and logits that they give."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file

FOLDER = Path(os.environ.get("QSDK_TEST_CHECKPOINTS") or "not set")
INDEX = json.loads((FOLDER / "index.json").read_text()) if FOLDER.is_dir() else {}


def error(got, expected):
    return ((got.float().cpu() - expected.float()).abs().max() / expected.float().abs().max()).item()


def sample(name):
    return FOLDER / INDEX[name]["path"], load_file(FOLDER / name / "expected.safetensors")
