"""From a round's updates to the next model. `merge` is the whole path."""
