"""Each use of a library's private names, and each change to a library at run time.

A module says which versions its patches hold for, and a patch says why it is needed.
"""
