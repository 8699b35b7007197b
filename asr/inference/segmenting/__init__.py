"""From a long recording and its untimed text to sentence-sized pieces.

`sentences` reads the text, `matching` finds it in what the model heard, and `pieces` cuts and checks each sentence.
"""
