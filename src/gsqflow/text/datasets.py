"""The records of a data set, streamed from the hub or from a folder laid out like one there."""

from gsqflow.config.text import Source
from gsqflow.errors import GsqflowError
from gsqflow.text.files import Records, without_nulls
from gsqflow.text.sources import PRESETS

# The first of these that a data set has is read, unless the config names another.
SPLITS = {"calibration": ("train",), "evaluation": ("test", "validation", "train")}


def dataset_records(path: str, part: Source, purpose: str, seed: int | None) -> Records:
    """With a `seed`, the data set's files are read in a shuffled order."""
    # Imported here, since it takes seconds and most runs don't need it.
    import datasets

    datasets.disable_progress_bars()
    datasets.config.USE_PARQUET_EXPORT = False  # a second host, which streaming has no need of
    subset = part.subset or (PRESETS[part.source].subset if part.source in PRESETS else None)
    try:
        splits = datasets.load_dataset(path, subset, revision=part.revision, streaming=True)
        usual = (name for name in (*SPLITS[purpose], *splits) if name in splits)
        split = part.split or next(usual)
        if split not in splits:
            raise GsqflowError(f"{part.source} has no split {split}, only {', '.join(splits)}.")
        rows = splits[split] if seed is None else splits[split].shuffle(seed=seed)
        for row in rows:
            yield f"{part.source}, a row of {split}", without_nulls(row)
    except GsqflowError:
        raise
    # The errors of `datasets`, of its readers and of the network share no base class.
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split()[:60])
        hint = " Name one with `subset`." if "Config name is missing" in reason else ""
        raise GsqflowError(f"Can't read the data set {part.source}: {reason}{hint}") from error
