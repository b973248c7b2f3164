"""From files to tokens: finding and reading text, training a tokenizer, and the token streams that result."""
