"""The table of a paper, with a line for each method, datasets across and a block for each backbone."""
