"""Tells the labels that a script's calls are shown with from those that the script gave them."""


class RangeName(str):
    """The name of the `record_function` range round a call. Unlike a `parlab.label`, ranks need not agree on it."""
