"""A job's kept models, and the named ones that are promoted from them."""
