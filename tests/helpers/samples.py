"""Files that the original libraries wrote, with the weights and logits that they give."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file

INDEX = {
    name: entry | {"folder": folder}
    for folder in map(Path, filter(None, os.environ.get("QSDK_TEST_CHECKPOINTS", "").split(os.pathsep)))
    for name, entry in json.loads((folder / "index.json").read_text()).items()
}


def error(got, expected):
    return ((got.float().cpu() - expected.float()).abs().max() / expected.float().abs().max()).item()


def sample(name):
    folder = INDEX[name]["folder"]
    return folder / INDEX[name]["path"], load_file(folder / name / "expected.safetensors")
