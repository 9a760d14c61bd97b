"""Random sequences of calls, with reloads in between, that must keep the product's promises.

To cover something new, add one entry:

    a strategy, an option or a constraint    choices.py
    a call that only reads                   readers.py
    a call that changes the experiment       verbs.py
    a limit to check                         promises.py

A failure is printed as a few lines of Python that repeat it.
`python -m benchmarks storage.sequences` runs any number of sequences.
"""
