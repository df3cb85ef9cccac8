"""The function that writes each kind of model folder."""

from gsqflow.export.dense import export_dense
from gsqflow.export.hf import export_hf

FOLDER_EXPORTERS = {"hf": export_hf, "dense": export_dense}
