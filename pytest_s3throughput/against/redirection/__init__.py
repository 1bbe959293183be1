"""What runs at the start of each of the base's processes.

It is copied beside a sitecustomize.py and imported under another name, since pytest warns about a
plugin that was imported before it. So it imports nothing of ours, and little else.
"""
