"""Defaults that the analyses share with their commands."""

REPEATS = 5
TOP = 10
REPORT_FILE = "report.html"
REPORT_TITLE = "Conceptual capacity"
FIGURE_FORMAT = "png"
