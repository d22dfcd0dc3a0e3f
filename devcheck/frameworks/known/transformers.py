from __future__ import annotations

from ..definition import Framework

_TRAINER = "transformers.trainer"
_BETWEEN_STEPS = (_TRAINER, "_maybe_log_save_evaluate")

FRAMEWORK = Framework(
    packages=("transformers",),
    oldest={"transformers": "4.44"},
    harmless_threads=("transformers.trainer_utils", "huggingface_hub.utils._telemetry"),
    loops=("Trainer.train", "Trainer.predict"),
    purposes={(_TRAINER, "save_model"): "save"},
    steps=((_TRAINER, "training_step"), (_TRAINER, "_run_epoch")),
    between_steps=(_BETWEEN_STEPS,),
    hook_callers=(("transformers.trainer_callback", "call_event"),),
    phases=((_TRAINER, "evaluate"), _BETWEEN_STEPS),
)
