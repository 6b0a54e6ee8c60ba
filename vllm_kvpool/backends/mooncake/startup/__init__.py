"""Mooncake's `setup`, and what surrounds it.

setup.py    the call itself, and its arguments
probe.py    whether it would succeed
offload.py  the folder that it gets for SSD offload
ports.py    the ports that it opens
"""
