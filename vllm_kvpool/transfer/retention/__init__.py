"""What a rank does about a job's `Retention`. docs/retention.md has the promises.

expiring.py  finds and names the objects that have a time to live
marks.py     the keys by which `kvpool clear --salt` says when it erased a salt
erasure.py   keeps a rank from reading or writing what such a mark covers
sweeper.py   removes what has expired, what was erased, and what lies under no key
"""
