"""Speed, memory and accuracy, each beside a peer or a ceiling measured in the same run."""
