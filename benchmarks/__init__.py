"""A regular package, as Opacus installs one of this name that would hide a bare folder."""
