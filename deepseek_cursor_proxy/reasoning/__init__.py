"""Stores each reply's reasoning, and gives it back to the turn that produced it and to no other.

Start with `restore`, which joins `stored` with the pure modules. docs/how-it-works.md has the ladder.
"""
