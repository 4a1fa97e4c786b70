"""The calling side of the device protocol, for an agent, a site and a peer alike."""
