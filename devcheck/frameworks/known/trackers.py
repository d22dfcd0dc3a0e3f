"""Progress bars, logs and experiment trackers. They leave threads running, which only report."""

from __future__ import annotations

from ..definition import Framework

_NAMES = """tqdm._monitor rich.live rich.progress logging.handlers loguru tensorboard tensorboardX wandb mlflow comet_ml
clearml aim neptune neptune_scale swanlab trackio dvclive codecarbon sentry_sdk"""

FRAMEWORK = Framework(packages=("tqdm",), harmless_threads=tuple(_NAMES.split()))
