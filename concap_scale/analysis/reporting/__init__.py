"""The HTML report: its page, its sections and the figures of single runs."""
