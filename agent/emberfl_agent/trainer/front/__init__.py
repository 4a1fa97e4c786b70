"""The frozen layers at the start of a model, whose work on a sample need be done only once."""
