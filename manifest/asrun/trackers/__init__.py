"""Puts the verdict beside a training's curves, in the tracker that the script logs to.

Each tracker is a module with `HOOKS`, which note in the spool which of its runs the command logs to, and
`send`, which adds the verdict to such a run once the command has ended.
"""

from asrun.trackers import mlflow, tensorboard, wandb

TRACKERS = {each.NAME: each for each in (wandb, mlflow, tensorboard)}
