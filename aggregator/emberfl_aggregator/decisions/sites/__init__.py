"""How a site runs its upstream's jobs. docs/sites.md is the guide."""
