"""The checks that `gcdbench check` runs on a component, and the files that `gcdbench new` writes."""
