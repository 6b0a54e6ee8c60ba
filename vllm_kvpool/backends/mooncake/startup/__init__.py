"""What surrounds Mooncake's `setup`.

probe.py    whether it would succeed
offload.py  the folder that it gets for SSD offload
ports.py    the ports that it opens
"""
