"""The operator's command and its REST client."""
