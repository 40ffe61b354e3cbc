from pathlib import Path
from typing import Annotated

from typer import Option

from rnn_adv.cli.console import print_text
from rnn_adv.cli.options import Model
from rnn_adv.cli.outputs import ONNX, check_outputs


def run_command(
    model: Model, output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")]
) -> None:
    """Write a detector, with its encoder, as an ONNX file."""
    check_outputs((output, ONNX), inputs=[model])
    from rnn_adv.detector.detector import Detector

    detector = Detector.load(model)
    detector.export(output)
    print_text(
        f"{output}: one input for each of the {len(detector.schema.fields)} fields; outputs "
        "score, alert, prediction and logits"
    )
