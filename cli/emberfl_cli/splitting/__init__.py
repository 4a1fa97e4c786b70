"""Describes a data set, and deals it out to folders for `emberfl split`."""
