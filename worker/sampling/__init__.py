"""From logits to tokens, and guesses at the tokens after them."""
