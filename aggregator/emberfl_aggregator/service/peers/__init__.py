"""The links between aggregators that are equals."""
