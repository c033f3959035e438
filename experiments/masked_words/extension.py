"""BERT's objective and two-way attention (Devlin et al., 2019), added to gptjax from outside.

The blank is the vocabulary's last token. With the `word` tokenizer that is the end of a document, or `<unk>` if the
text is a single one; either way it is no word, and is never a target.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gptjax

BLANK = "___"


@gptjax.register("attention", "two_way")
def two_way(
    layer: Any, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, distance_BTS: jax.Array, visible_BTS: jax.Array
) -> jax.Array:
    """Each token sees its whole document. Causal attention would also ask for `distance_BTS >= 0`."""
    return jax.nn.dot_product_attention(q_BTHE, k_BSKE, v_BSKE, mask=visible_BTS[:, None])


@gptjax.register("objective", "masked_words", mask_rate=0.15)
class MaskedWords(gptjax.Objective):
    """Predicts `train.mask_rate` of each row's tokens. Of those, 80% are blanked, 10% swapped and 10% left."""

    @property
    def chosen_per_row(self) -> int:
        rate = self.config.train.mask_rate
        if not 0 < rate < 1:
            raise gptjax.Error(f"train.mask_rate={rate} must lie between 0 and 1.")
        return max(1, round(rate * self.config.sequence_length))

    def examples(self, batch: gptjax.Batch, keys_B: jax.Array) -> gptjax.Batch:
        blank = self.config.model.vocab_size - 1

        def hide(tokens_T: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            where, how, what = jax.random.split(key, 3)
            chosen_T = (jax.random.permutation(where, len(tokens_T)) < self.chosen_per_row) & (tokens_T != blank)
            fate_T = jax.random.uniform(how, tokens_T.shape)
            random_T = jax.random.randint(what, tokens_T.shape, 0, blank)
            shown_T = jnp.select([fate_T < 0.8, fate_T < 0.9], [blank, random_T], tokens_T)
            return jnp.where(chosen_T, shown_T, tokens_T), chosen_T

        inputs_BT, chosen_BT = jax.vmap(hide)(batch.inputs_BT, keys_B)
        # The batch's own weights are 0 where validation pads it.
        return gptjax.Batch(inputs_BT, batch.inputs_BT, chosen_BT * batch.weights_BT, batch.segments_BT)

    def loss(self, x_BTD: jax.Array, head: Any, batch: gptjax.Batch) -> jax.Array:
        """The usual loss, with logits for the N chosen tokens alone. In a small model they are most of the work."""
        weights_BN, places_BN = jax.lax.top_k(batch.weights_BT, self.chosen_per_row)
        targets_BN = jnp.take_along_axis(batch.targets_BT, places_BN, axis=1)
        x_BND = jnp.take_along_axis(x_BTD, places_BN[..., None], axis=1)
        return super().loss(x_BND, head, batch._replace(targets_BT=targets_BN, weights_BT=weights_BN))


def word_ids(lm: gptjax.LanguageModel) -> np.ndarray:
    """The tokens that are words: not punctuation, numbers, `<unk>` or the blank."""
    return np.flatnonzero([lm.tokenizer.decode([token]).isalpha() for token in range(lm.tokenizer.vocab_size - 1)])


def fill_in(lm: gptjax.LanguageModel, text: str) -> str:
    """Puts a word in brackets for each `___`. It fills the surest blank first, and then looks again."""
    words, allowed = text.split(), word_ids(lm)
    blanks = [place for place, word in enumerate(words) if word == BLANK]
    if not blanks:
        raise gptjax.Error(f"There is nothing to fill in. Write {BLANK} for a word, with spaces around it.")
    tokens_T = np.full(len(words), lm.tokenizer.vocab_size - 1)
    tokens_T[[word != BLANK for word in words]] = lm.tokenizer.encode(" ".join(w for w in words if w != BLANK))
    while blanks:
        chances_NW = np.asarray(jax.nn.softmax(lm.logits([tokens_T])[0, blanks]))[:, allowed]
        row, column = np.unravel_index(chances_NW.argmax(), chances_NW.shape)
        place = blanks.pop(row)
        tokens_T[place] = allowed[column]
        words[place] = f"[{lm.tokenizer.decode([tokens_T[place]])}]"
    return " ".join(words)
