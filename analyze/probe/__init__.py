"""Experiments on a running, tapped server: `server` talks to it, and `experiment` judges what it recorded."""
