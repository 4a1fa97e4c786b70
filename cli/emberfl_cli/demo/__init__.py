"""The demo: a real aggregator and real agents on loopback, with their power cut."""
