"""What a statement would read, write and take as parameters in a session, and the policy on that."""
