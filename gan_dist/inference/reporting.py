"""What the report shows of a run that is not in memory."""

from gan_dist.errors import UsageError
from gan_dist.inference.run import load_run
from gan_dist.inference.scoring import training_data
from gan_dist.output.folder import RunFolder
from gan_dist.output.report import RunView
from gan_dist.training.domains import is_data_of
from gan_dist.training.showing import describe


def view(path: str) -> RunView:
    """The curves and samples need only the folder. The neighbours need a checkpoint and the data too."""
    folder = RunFolder(path)
    if not (folder.metrics.exists() or folder.checkpoints()):
        raise UsageError(f"{path} is not a run. Give the folder that `train --out` wrote, such as runs/dcgan.")
    try:
        run = load_run(path)
        datasets = training_data(run)
        if not is_data_of(run._checkpoint.record, datasets):
            raise UsageError("The data is not what this run was trained on.")
    except UsageError as error:
        return describe(folder, None, [], f"The nearest training images cannot be shown. {error}")
    return describe(folder, run._model, datasets)
