"""What a rank does about a request's `Retention`. docs/retention.md has the promises.

terms.py    that value
layer.py    keeps each job to it
marks.py    the keys by which `kvpool clear --salt` says when it erased a salt
erasure.py  reads those marks
sweeper.py  removes what has expired, what was erased, and what lies under no key
"""
