"""Every option, with its type, its default and its help. Flags and keywords are derived from these."""
