"""The built-in GCD methods, each in one file or folder.

Start with `base.py` for the hooks, then `gcd.py` and `simgcd.py`. Where a paper and its authors' code
disagree, a method follows the code, because the published scores come from it.

The docstrings share this notation. `f` is the backbone's class token and `K` is the number of classes, known
and novel. A batch has `B` images in `V` views, so its tensors have `V·B` rows. `V` is 2 unless a subclass
declares more views.
"""
