from __future__ import annotations

from ..definition import Framework

FRAMEWORK = Framework(packages=("deepspeed",), purposes={("deepspeed.runtime.engine", "save_checkpoint"): "save"})
