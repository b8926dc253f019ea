import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from qsdk._checkpoints.files import locate
from qsdk._checkpoints.reading import DENSE, open_checkpoint
from qsdk._cli.options import EmbeddingsOption, GgufOption, GroupSizeOption, ModelArgument, QuantizeOption, quantization
from qsdk._cli.output import plain
from qsdk._cli.tokenizer import TOKENIZER_FILES, load_tokenizer, tokenizer_source
from qsdk._errors import InvalidValueError, QsdkError
from qsdk._files import staged
from qsdk._integrations.transformers.loading import load_checkpoint


def convert(
    source: ModelArgument,
    destination: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
    scheme: QuantizeOption = None,
    group_size: GroupSizeOption = None,
    embeddings: EmbeddingsOption = False,
    gguf_file: GgufOption = None,
) -> None:
    """Write a checkpoint in qsdk's format. Quantized weights carry over exactly; a dense model is quantized."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InvalidValueError(f"{destination} already exists; name a new or empty folder")
    checkpoint = open_checkpoint(locate(source, gguf_file=gguf_file))
    model, _ = load_checkpoint(
        checkpoint, device_map="cpu", quantize=quantization(checkpoint, scheme, group_size, embeddings)
    )
    with staged(destination.resolve()) as draft:
        model.save_pretrained(draft)
        if checkpoint.where.suffix.lower() == ".gguf" or not Path(source).exists():
            try:
                load_tokenizer(tokenizer_source(source, checkpoint.where, gguf_file)).save_pretrained(draft)
            except QsdkError as error:
                print(plain(f"warning: no tokenizer was saved: {error}"), file=sys.stderr)
        else:
            for pattern in (*TOKENIZER_FILES, "*processor_config.json"):
                for file in filter(Path.is_file, checkpoint.where.parent.glob(pattern)):
                    shutil.copyfile(file, draft / file.name)
    size = sum(file.stat().st_size for file in destination.glob("*.safetensors"))
    origin = "quantized from a dense model" if checkpoint.method == DENSE else f"from {checkpoint.method}"
    print(plain(f"Wrote {destination}: {size / 1e6:.1f} MB of weights, {origin}."))
