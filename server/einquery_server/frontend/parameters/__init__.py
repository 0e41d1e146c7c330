"""What changes from one run of a statement to the next: parameters, literals that vary, and the clock."""
