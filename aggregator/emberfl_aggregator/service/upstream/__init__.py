"""`emberfl serve --upstream`: this aggregator as one device of another."""
