"""Distillation, added to gptjax from outside: the student learns a frozen teacher's whole next-token distribution."""

import jax
import jax.numpy as jnp

import gptjax


@gptjax.register("objective", "distillation", teacher="openai-community/gpt2", teacher_share=0.5)
class Distillation(gptjax.Objective):
    """The cross-entropy against a mixture: `train.teacher_share` of the teacher's chances, and the rest on the text."""

    def loss(self, x_BTD: jax.Array, head: gptjax.Head, batch: gptjax.Batch) -> jax.Array:
        share = self.config.train.teacher_share
        if not 0 <= share <= 1:
            raise gptjax.Error(f"train.teacher_share={share} must lie between 0 and 1.")
        teacher_BTD, teacher_head = self.frozen(self.config.train.teacher, batch)
        teacher_BTV = jax.nn.log_softmax(teacher_head.logits(teacher_BTD))
        student_BTV = jax.nn.log_softmax(head.logits(x_BTD))

        def on_text(log_chances_BTV: jax.Array) -> jax.Array:
            return -jnp.take_along_axis(log_chances_BTV, batch.targets_BT[..., None], axis=-1)[..., 0]

        figures = {
            "student_loss": on_text(student_BTV),
            "teacher_loss": on_text(teacher_BTV),
            "divergence": (jnp.exp(teacher_BTV) * (teacher_BTV - student_BTV)).sum(axis=-1),
        }
        sums = {name: (figure_BT * batch.weights_BT).sum() for name, figure_BT in figures.items()}
        for name, total in sums.items():
            self.layer.log(name, total / jnp.maximum(batch.weights_BT.sum(), 1))
        return (1 - share) * sums["student_loss"] + share * sums["divergence"]
