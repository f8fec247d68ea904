"""The version, known also to a checkout that is not installed."""

VERSION = "0.1.0"
