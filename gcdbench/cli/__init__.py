"""Arguments in; tables, progress and errors out."""
