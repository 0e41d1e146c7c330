"""SQL as text: tokens, statements, what they mention and write, and the policy on them."""
