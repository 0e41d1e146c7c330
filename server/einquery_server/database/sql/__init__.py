"""SQL as text: tokens, names, statements and what they mention."""
