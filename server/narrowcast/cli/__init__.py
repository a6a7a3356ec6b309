"""Arguments in, tables and progress bars out."""
