"""One reader for each kind of text file. Each yields the text of its records, empty ones too."""
