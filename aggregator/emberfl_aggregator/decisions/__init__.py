"""Pure functions of state and time. Each decision comes with a reason for the operator."""
