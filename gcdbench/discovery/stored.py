"""Reads what a finished run has stored for its images. That needs no model, plugin or dataset."""

from pathlib import Path

import pandas as pd
from safetensors.numpy import load_file

from gcdbench.core.errors import InputError, suggest
from gcdbench.discovery.predictor import find_record, training_of
from gcdbench.engine.stages.run_files import read_assignments
from gcdbench.store.records import RunRecord


def stored_output(run: Path, output: str) -> pd.DataFrame:
    """Returns one of the method's outputs, with a row for each image under its name."""
    file, _ = find_record(run)
    outputs = load_file(training_of(file, RunRecord.read(file)).with_name("outputs.safetensors"))
    if output not in outputs:
        raise InputError(f"The run {file.parent} has no output {output!r}. {suggest(output, outputs)}")
    return pd.DataFrame(outputs[output], index=pd.Index(read_assignments(file.parent)[0], name="image"))
